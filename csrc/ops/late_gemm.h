// Checkpointing stops a recomputation as soon as the last tensor is saved. F.linear saves its
// inputs before it computes, so the last layer of a block costs nothing there. Our call has to save
// B x, but the base layer's GEMM can wait until that is done.
#pragma once

#include <c10/util/ScopeExit.h>

#include <functional>
#include <utility>

namespace lowrank::op {

class LateGemm {
 public:
  // Returns call(), but holds back the GEMM that it may end with. Nothing may read its result
  // before finish().
  auto hold_back(auto call) {
    const auto reset = c10::make_scope_exit([] { holder() = nullptr; });
    holder() = this;
    return call();
  }

  void finish() const {
    if (gemm_) gemm_();
  }

  static bool is_wanted() { return holder() != nullptr; }
  static void hold(std::function<void()> gemm) { holder()->gemm_ = std::move(gemm); }

 private:
  static LateGemm*& holder() {
    thread_local LateGemm* own = nullptr;
    return own;
  }

  std::function<void()> gemm_;
};

}  // namespace lowrank::op
