#include "lowrank/dispatch/cards.h"

#include <algorithm>
#include <cstdlib>

#include "lowrank/api.h"
#include "lowrank/runtime/query.h"

namespace lowrank {

Device device_facts(int ordinal) {
  const Device real = query_device(ordinal);
  const char* name = std::getenv("LOWRANK_TEST_CARD");
  if (name == nullptr || *name == 0) return real;
  const auto* card = std::ranges::find(kCards, name, &Card::name);
  if (card == kCards.end()) {
    std::string names;
    for (const Card& own : kCards) names.append(own.name).append(", ");
    throw std::runtime_error("lowrank: expected LOWRANK_TEST_CARD to be one of " + names +
                             "but it is " + name);
  }
  // Some kernels are compiled in another way without tensor cores.
  const Device& wanted = card->device;
  if (wanted.has_tensor_cores() != real.has_tensor_cores() ||
      (wanted.has_clusters() && !real.has_clusters()) ||
      (wanted.has_wgmma() && !real.has_wgmma()) ||
      wanted.shared_per_block > real.shared_per_block) {
    throw std::runtime_error(std::string("lowrank: this build on this GPU cannot run as the ") +
                             name + ". `make test-cards` builds the kernels that it needs");
  }
  if (is_emulated()) return wanted;
  // A plan for more or fewer SMs than there are would say nothing about the card's speed.
  Device stand_in = wanted;
  stand_in.sms = real.sms;
  stand_in.gigabytes_per_second = real.gigabytes_per_second;
  if (wanted.has_clusters()) stand_in.clusters = real.clusters;
  return stand_in;
}

}  // namespace lowrank
