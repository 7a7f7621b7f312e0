#include "conformance/cases/rows.h"

namespace gatefuse::conformance {
namespace {

struct Shape {
  int64_t tokens;
  int64_t sequences;
  bool tables = true;
  bool outside = false;  // starts that go back or lie outside, and draws that are no tokens
  Layout layout = Layout::dense;
};

void build(Problem& problem, const Shape& shape) {
  // So few that many drafts are right, and that a sequence draws one token twice.
  constexpr int64_t vocabulary = 3;
  constexpr int64_t table_rows = 5;
  auto& call = problem.start<AcceptDrafts>();
  problem.layout = shape.layout;
  synthetic::Random& random = problem.random;
  const auto integers = [](std::initializer_list<int64_t> sizes, const auto& make) {
    HostTensor tensor(Type::i32, sizes);
    for (int64_t index = 0; index < static_cast<int64_t>(tensor.bytes() / sizeof(int32_t)); ++index)
      tensor.data<int32_t>()[index] = static_cast<int32_t>(make(index));
    return tensor;
  };
  const auto any_token = [&](int64_t /*index*/) {
    return shape.outside ? random.below(vocabulary + 2) - 1 : random.below(vocabulary);
  };
  const HostTensor tokens = integers({shape.tokens}, any_token);
  problem.constant(call.tokens, tokens);
  problem.constant(call.draws, integers({shape.tokens}, [&](int64_t index) -> int64_t {
                     const bool is_right = index + 1 < shape.tokens && random.below(3) != 0;
                     return is_right ? tokens.data<int32_t>()[index + 1] : any_token(index);
                   }));
  problem.constant(call.starts, integers({shape.sequences}, [&](int64_t index) {
                     if (shape.outside) return random.below(shape.tokens + 20) - 10;
                     return index * shape.tokens / shape.sequences;
                   }));
  const auto written = [&](Tensor& argument, const HostTensor& content, bool is_read = false) {
    problem.view(argument, problem.array({.content = content, .read = is_read, .written = true}));
  };
  written(call.rows, HostTensor(Type::i32, {shape.sequences}));
  written(call.next_tokens, HostTensor(Type::i32, {shape.sequences}));
  if (shape.tables) {
    const auto small = [&](int64_t /*index*/) { return random.below(1000); };
    problem.constant(call.table, integers({table_rows, shape.tokens}, small));
    written(call.chosen, HostTensor(Type::i32, {table_rows, shape.sequences}));
    written(call.counts, integers({shape.sequences, vocabulary}, small), true);
    problem.constant(
        call.count_rows, integers({shape.sequences}, [&](int64_t index) {
          return index % 4 == 1 ? -1 : index % 4 == 3 ? shape.sequences : shape.sequences - 1 - index;
        }));
  }

  AcceptDrafts defined = call;
  std::vector<std::tuple<const char*, const Tensor*, HostTensor>> results;
  for (const auto& [name, member] : {std::pair{"rows", &AcceptDrafts::rows},
                                     {"next_tokens", &AcceptDrafts::next_tokens},
                                     {"chosen", &AcceptDrafts::chosen},
                                     {"counts", &AcceptDrafts::counts}}) {
    if (!(call.*member)) continue;
    const HostTensor expected = HostTensor::copy_of(call.*member);
    defined.*member = expected.view();
    results.emplace_back(name, &(call.*member), expected);
  }
  reference::perform(defined);
  for (const auto& [name, output, expected] : results) expect_bits(problem, name, *output, expected);
}

}  // namespace

void add_accept_drafts_cases(Cases& cases) {
  const auto add = [&](const std::string& label, const Shape& shape, Property property = Property::none) {
    cases.push_back({join_text(AcceptDrafts::name, "/", label, "/T", shape.tokens, ",S", shape.sequences),
                     [=](Problem& problem) { build(problem, shape); }, property, true});
  };
  add("one", {4, 1});
  add("many", {700, 150});
  add("no-drafts", {9, 9, false});
  add("without-tokens", {5, 12});
  add("outside", {60, 90, true, true});
  add("empty", {0, 0});
  add("replay", {30, 7}, Property::replay);
  for (const Layout layout : strided_layouts)
    add(join_text("layouts/", static_cast<int>(layout)), {.tokens = 40, .sequences = 9, .layout = layout});
}

}  // namespace gatefuse::conformance
