#include "base/tensor.h"

#include <gtest/gtest.h>

#include <set>
#include <vector>

#include "synthetic/random.h"

namespace gatefuse {
namespace {

std::set<const std::byte*> bytes_of(const Tensor& tensor) {
  std::set<const std::byte*> bytes;
  for (int64_t row = 0; row < tensor.rows(); ++row) {
    for (int64_t i = 0; i < tensor.row_bytes(); ++i) bytes.insert(tensor.row(row) + i);
  }
  return bytes;
}

Tensor random_view(synthetic::Random& random, std::byte* middle) {
  Tensor view{middle + random.below(40), Type::i8, static_cast<int>(1 + random.below(max_rank))};
  for (int axis = 0; axis < view.rank; ++axis) view.shape[axis] = 1 + random.below(3);
  for (int axis = 0; axis + 1 < view.rank; ++axis)
    view.strides[axis] = (random.below(13) - 6) * (2 + random.below(3));
  return view;
}

TEST(Tensor, RandomViewsAgreeWithTheirSetsOfBytes) {
  synthetic::Random random(1);
  std::vector<std::byte> memory(1024);
  int told_apart = 0;
  for (int round = 0; round < 10000; ++round) {
    const Tensor first = random_view(random, &memory[512]);
    const Tensor second = random_view(random, &memory[512]);
    auto bytes = bytes_of(first);
    ASSERT_EQ(first.at() + extent(first).begin, *bytes.begin());
    ASSERT_EQ(first.at() + extent(first).end, *bytes.rbegin() + 1);
    ASSERT_TRUE(std::ssize(bytes) == first.bytes() || may_overlap_itself(first)) << round;
    auto others = bytes_of(second);
    bytes.merge(others);  // leaves the shared ones behind
    ASSERT_TRUE(others.empty() || may_overlap(first, second)) << round;
    told_apart += may_overlap(first, second) ? 0 : 1;
  }
  EXPECT_GT(told_apart, 1000);
}

TEST(Tensor, ViewsIntoOnePanelAreToldApart) {
  std::vector<float> memory(size_t{5} * 4 * 24);
  const Tensor panel = Tensor::dense(memory.data(), Type::f32, {5, 4, 24});
  for (const int axis : {0, 1, 2}) {
    EXPECT_FALSE(may_overlap(panel.slice(axis, 0, 2), panel.slice(axis, 2, 2))) << axis;
    EXPECT_TRUE(may_overlap(panel.slice(axis, 0, 3), panel.slice(axis, 2, 2))) << axis;
    EXPECT_FALSE(may_overlap_itself(panel.slice(axis, 1, 2))) << axis;
  }
  EXPECT_FALSE(may_overlap(panel, panel.slice(0, 0, 0)));
  EXPECT_TRUE(may_overlap_itself(panel.repeat(0, 2)));
}

TEST(Tensor, TriplesInAPaddedPanelAreToldApart) {
  std::vector<float> memory(size_t{5} * 97);
  Tensor panel = Tensor::dense(memory.data(), Type::f32, {5, 4, 24});
  panel.strides[0] += sizeof(float);
  EXPECT_FALSE(may_overlap(panel.slice(2, 0, 8), panel.slice(2, 8, 8)));
  EXPECT_TRUE(may_overlap(panel.slice(2, 0, 9), panel.slice(2, 8, 8)));
}

TEST(Tensor, SlicesOfPackedRowsStepByBlocks) {
  std::vector<std::byte> memory(size_t{2} * 3 * 288);
  const Tensor bank = Tensor::dense(memory.data(), Type::q4_k, {2, 3, 512});
  EXPECT_EQ(bank.select(0, 1).slice(1, 256, 256).row(2), &memory[5 * 288 + 144]);
  EXPECT_TRUE(same_view(bank.repeat(1, 7).select(1, 4), bank));
}

}  // namespace
}  // namespace gatefuse
