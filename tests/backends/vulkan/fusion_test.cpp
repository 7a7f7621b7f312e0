// The fused forms that only whole models use. The conformance cases have the values of fused linears.
#include <cstring>

#include "mock_driver.h"
#include "synthetic/random.h"

namespace gatefuse::vulkan {
namespace {

class VulkanFusion : public VulkanTest {
 protected:
  void SetUp() override {
    VulkanTest::SetUp();
    if (!IsSkipped() && !HasFailure()) device_ = open();
  }

  void TearDown() override {
    memory_.clear();
    device_.reset();
    VulkanTest::TearDown();
  }

  Tensor upload(const HostTensor& host) {
    Tensor copy = host.view();
    copy.data = memory_.emplace_back(device_->allocate(host.bytes())).get();
    device_->upload(copy.data, host.data(), host.bytes(), nullptr);
    return copy;
  }

  Tensor gaussian(Type type, std::initializer_list<int64_t> shape) {
    return upload(synthetic::gaussian(type, shape, random_));
  }

  Tensor ids(const std::vector<int32_t>& values) {
    const HostTensor host(Type::i32, {std::ssize(values)});
    std::memcpy(host.data(), values.data(), host.bytes());
    return upload(host);
  }

  HostTensor download(const Tensor& dense) {
    HostTensor host(dense.type, std::span(dense.shape).first(dense.rank));
    device_->download(host.data(), dense.data, host.bytes(), nullptr);
    return host;
  }

  Tensor copy_of(const Tensor& dense) { return upload(download(dense)); }

  // Gives the number of barriers between its dispatches.
  int run(const Operation& operation) {
    const size_t bytes = device_->plan(operation).workspace_bytes;
    const int before = driver.barriers_between_dispatches;
    device_->run(operation, {nullptr, memory_.emplace_back(device_->allocate(bytes)).get(), bytes});
    return driver.barriers_between_dispatches - before;
  }

  void expect_same(const Tensor& got, const Tensor& expected) {
    EXPECT_EQ(std::memcmp(download(got).data(), download(expected).data(), got.bytes()), 0);
  }

  synthetic::Random random_{5};
  std::unique_ptr<Device> device_;
  std::vector<Handle> memory_;
};

TEST_F(VulkanFusion, ProjectionsWaitOnlyForTheirRoundedInput) {
  driver.runs_dispatches = false;
  for (const auto& [tokens, barriers] : {std::pair{1, 0}, {20, 1}}) {
    const Tensor weight = gaussian(Type::f32, {8, 32});
    Linear call{gaussian(Type::f32, {tokens, 32}), weight, {}, gaussian(Type::f32, {tokens, 16})};
    call.fusion = {.norm_weight = gaussian(Type::f32, {32}), .others = {Projection{weight}}};
    EXPECT_EQ(run(call), barriers);
  }
}

TEST_F(VulkanFusion, TheRotationWritesTheCaches) {
  constexpr int64_t tokens = 5;
  constexpr int64_t size = 22;
  for (const auto& [type, has_bias] : {std::pair{Type::f32, false}, {Type::bf16, true}}) {
    // The last two tokens lie outside the caches.
    QkNormRope fused{.q = gaussian(type, {tokens, 4, size}),
                     .k = gaussian(type, {tokens, 2, size}),
                     .v = gaussian(type, {tokens, 2, size}),
                     .cos = gaussian(Type::f32, {8, 8}),
                     .sin = gaussian(Type::f32, {8, 8}),
                     .positions = ids({3, 0, 3, 4, 1}),
                     .k_weight = gaussian(Type::f32, {size}),
                     .v_bias = has_bias ? gaussian(Type::f32, {2, size}) : Tensor{}};
    QkNormRope plain = fused;
    for (Tensor* heads : {&plain.q, &plain.k, &plain.v}) *heads = copy_of(*heads);
    fused.k_cache = gaussian(Type::f16, {2, 4, 2, size});
    fused.v_cache = gaussian(Type::f16, {2, 4, 2, size});
    fused.slots = ids({0, 1, 1, 0, 2});
    const KvAppend append{copy_of(fused.k_cache), copy_of(fused.v_cache), plain.k, plain.v, fused.slots,
                          fused.positions};
    run(plain);
    run(append);
    EXPECT_EQ(run(fused), 0);
    expect_same(fused.q, plain.q);
    expect_same(fused.k, plain.k);
    expect_same(fused.v, plain.v);
    expect_same(fused.k_cache, append.k_cache);
    expect_same(fused.v_cache, append.v_cache);
  }
}

}  // namespace
}  // namespace gatefuse::vulkan
