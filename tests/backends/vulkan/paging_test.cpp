// How attention over pages is planned. The conformance cases have its values.
#include "mock_driver.h"

namespace gatefuse::vulkan {
namespace {

using VulkanPaging = VulkanTest;

TEST_F(VulkanPaging, TheWorkspaceDependsOnNeitherTheTableNorThePool) {
  const auto device = open();
  const auto workspace_bytes = [&](int64_t width, int64_t pages) {
    const Tensor heads = Tensor::dense(nullptr, Type::f32, {3, 4, 64});
    const Tensor cache = Tensor::dense(nullptr, Type::q8_0, {pages, 16, 2, 64});
    const Tensor indices = Tensor::dense(nullptr, Type::i32, {2});
    CachedAttention call{heads, cache, cache, indices, indices, indices, {}, heads};
    call.page_table = Tensor::dense(nullptr, Type::i32, {2, width});
    return device->plan(call).workspace_bytes;
  };
  EXPECT_EQ(workspace_bytes(2048, 100000), workspace_bytes(1, 1));
}

}  // namespace
}  // namespace gatefuse::vulkan
