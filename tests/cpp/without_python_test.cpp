// A C++ program can load the ops and call them, as the runner of an AOTInductor package does.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

TEST(Ops, RunWithoutPython) {
  ASSERT_NE(dlopen(LOWRANK_OPS_LIBRARY, RTLD_NOW), nullptr) << dlerror();
  EXPECT_EQ(dlsym(RTLD_DEFAULT, "Py_Initialize"), nullptr);

  const at::Tensor v = at::ones({8}).set_requires_grad(true);
  const c10::IValue none;
  std::vector<c10::IValue> stack{at::ones({4, 2}), at::ones({2, 8}), v, none, none, none};
  c10::Dispatcher::singleton().findSchemaOrThrow("lowrank::matmul", "").callBoxed(stack);
  const at::Tensor y = stack.at(0).toTensor();
  EXPECT_TRUE(y.equal(at::ones({4}).mul(16)));
  y.sum().backward();
  EXPECT_TRUE(v.grad().equal(at::ones({8}).mul(8)));
}
