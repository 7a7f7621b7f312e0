#include "conformance/cases/rows.h"

namespace gatefuse::conformance {
namespace {

struct Mode {
  int block_size = 0;
  bool signs = false;
  bool inverse = false;
  int64_t piece_size = 0;  // if not 0, x is a transposed view of pieces of this size, in threes
};

Tensor transposed(Tensor pieces) {
  std::swap(pieces.shape[1], pieces.shape[2]);
  std::swap(pieces.strides[1], pieces.strides[2]);
  return pieces;
}

void build(Problem& problem, const Setting& setting, const Mode& mode) {
  auto& call = problem.start<Hadamard>();
  call.block_size = mode.block_size;
  call.inverse = mode.inverse;
  const int64_t columns = setting.columns;
  const int64_t size = mode.piece_size;
  HostTensor x =
      size == 0 ? make_rows(problem, setting, setting.input, {setting.tokens, columns})
                : make_rows(problem, setting, setting.input, {setting.tokens, 3, columns / size / 3, size});
  const size_t array =
      add_main_array(problem, setting, {.content = std::move(x), .per_token = true, .read = true});
  problem.view(call.x, array, size == 0 ? Problem::Cut{} : Problem::Cut{transposed});
  if (mode.signs) problem.constant(call.signs, synthetic::gaussian(setting.side, {columns}, problem.random));
  if (setting.in_place) {
    problem.in_place(call.out, call.x);
  } else {
    problem.output(call.out, setting.output, {setting.tokens, columns});
  }
  expect_rows(problem, "out", call.out, reference::evaluate(call), setting.input);
}

void add(Cases& cases, const Setting& setting, const Mode& mode) {
  const std::string name =
      join_text("block", mode.block_size, mode.signs ? ",signs" : "", mode.inverse ? ",inverse" : "",
                mode.piece_size != 0 ? ",pieces" : "", setting.in_place ? ",in-place" : "");
  add_row_case(cases, Hadamard::name, setting, name,
               [mode](Problem& problem, const Setting& same) { build(problem, same, mode); });
}

}  // namespace

void add_hadamard_cases(Cases& cases) {
  size_t index = 0;
  for (Setting setting : row_settings()) {
    if (setting.ids == Ids::outside || setting.label == "columns") continue;
    const int block_size = setting.columns < 256 ? 16 : turn(std::array{32, 64, 256}, ++index);
    setting.columns = round_up<int64_t>(setting.columns, block_size);
    setting.small = setting.small && setting.label == "types";
    // Gaussian factors would take large values past F16's range.
    add(cases, setting, {block_size, setting.has_plain_range() && index % 4 != 0, index % 5 < 2});
  }
  for (int size = smallest_hadamard_block; size <= largest_hadamard_block; size *= 2) {
    const Setting setting{
        .label = "sizes", .tokens = 3, .columns = int64_t{3} * size, .in_place = true, .small = size >= 2048};
    for (const bool inverse : {false, true}) add(cases, setting, {size, true, inverse});
  }
  for (const Layout layout : {Layout::dense, Layout::padded, Layout::odd, Layout::reversed}) {
    const Setting setting{.label = "pieces",
                          .tokens = 5,
                          .columns = 2304,
                          .input = turn(float_types, ++index),
                          .layout = layout,
                          .small = layout == Layout::dense};
    add(cases, setting, {.block_size = 256, .signs = true, .piece_size = 48});
    add(cases, setting, {.block_size = 32, .piece_size = 128});
  }
}

}  // namespace gatefuse::conformance
