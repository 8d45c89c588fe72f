// The ops that only programs exported by earlier releases name. Each passes its arguments, by name,
// to the op that has taken its place.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace lowrank::op {
namespace {

void call_successor(const c10::OperatorHandle& stored, torch::jit::Stack* stack) {
  const c10::FunctionSchema& given = stored.schema();
  const std::string name = given.name() == "lowrank::layer"
                               ? "lowrank::product"
                               : "lowrank::" + given.name().substr(given.name().find("linear"));
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  const std::vector<c10::IValue> values = torch::jit::pop(*stack, given.arguments().size());
  for (const c10::Argument& wanted : op.schema().arguments()) {
    const std::optional<int> place = given.argumentIndexWithName(wanted.name());
    stack->push_back(place                     ? values[*place]
                     : wanted.name() == "rows" ? true
                                               : wanted.default_value().value_or(c10::IValue()));
  }
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lowrank, library) {
  const auto define = [&](const std::string& schema) {
    library.def(schema.c_str(), torch::CppFunction::makeFromBoxedFunction<call_successor>(),
                {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
  };
  for (const auto& [name, arguments] :
       {std::pair<std::string, std::string>{
            "layer_linear",
            "Tensor A, Tensor B, Tensor? bias, float scale, Tensor? scales, Tensor? add, "
            "Tensor? index"},
        {"layer_linear_list",
         "Tensor[] A, Tensor[] B, int[] slots, int pairs, Tensor? bias, float[] scale, "
         "Tensor? scales, Tensor? add, Tensor index"}}) {
    const std::string opening = "(Tensor? weight, float dropout, Tensor x, " + arguments;
    define(name + opening + ") -> Tensor");
    define((name + "_out").append(opening).append(", Tensor(a!) out) -> ()"));
  }
  define(
      "layer(Tensor[] A, Tensor[] B, Tensor x, Tensor? weight, Tensor? bias, Tensor? add, "
      "Tensor? scales, Tensor? index, Tensor? seed, float[] scale, float dropout, bool packed, "
      "bool keep) -> Tensor[]");
}

}  // namespace lowrank::op
