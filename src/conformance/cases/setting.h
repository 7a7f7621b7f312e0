// What the cases vary, and the data that goes with it.
#pragma once

#include "backends/reference/operators.h"
#include "conformance/case.h"
#include "formats/formats.h"

namespace gatefuse::conformance {

inline constexpr std::array float_types{Type::f32, Type::f16, Type::bf16};
inline constexpr std::array precisions{Precision::fast, Precision::exact};
inline constexpr std::array strided_layouts{Layout::padded, Layout::shifted, Layout::odd, Layout::reversed};
inline constexpr std::array property_labels{
    std::pair{"threads", Property::threads}, std::pair{"batches", Property::batches},
    std::pair{"isolation", Property::isolation}, std::pair{"replay", Property::replay}};

// Going round several lists at different paces covers their pairs without running their product.
template <class List>
auto turn(const List& list, size_t index) {
  return list[index % list.size()];
}

enum class Ids {
  uniform,    // distinct within a token
  skewed,     // a few experts take most tokens
  last,       // all on the last expert
  repeated,   // all 0
  outside,    // some valid, and some of every kind that is not
  none,       // all -1
  staircase,  // expert e has staircase_steps[e] slots
};

// Both sides of every count of tokens at which a kernel may take another tile.
inline constexpr std::array<int64_t, 28> staircase_steps{0,  1,  2,   3,   7,   8,   9,   15, 16, 17,
                                                         31, 32, 33,  47,  48,  49,  63,  64, 65, 95,
                                                         96, 97, 127, 128, 129, 144, 145, 257};

// An operator ignores what it does not have.
struct Setting {
  std::string label;
  int64_t tokens = 1;
  int64_t rows = 256;     // N, or the experts' ffn size
  int64_t columns = 256;  // K, or the hidden size
  int64_t experts = 4;
  int top_k = 2;
  Ids ids = Ids::uniform;
  Type format = Type::q4_k;
  Type up_format = format;
  Type down_format = format;  // gives way to another if its blocks do not divide the rows
  Arithmetic arithmetic;
  Type input = Type::f32;
  Type output = Type::f32;
  Type side = Type::f32;  // of biases and slot weights
  Type id_type = Type::i32;
  Layout layout = Layout::dense;
  Activation activation;
  bool bias = false;
  bool scaled = false;    // each matrix has a scale
  bool merged = false;    // gate and up are views of one bank
  bool per_slot = false;  // x has a row a slot
  bool in_place = false;  // where the input and output types agree
  float input_deviation = 1;
  float weight_deviation = 0;  // 0 keeps outputs as large as inputs
  float down_deviation = weight_deviation;
  float bias_mean = 0;
  bool uneven_tokens = false;  // their sizes range from 0 to a thousand times input_deviation
  bool zero_blocks = false;    // MXFP4 weights have some, with any scale
  Property property = Property::none;
  bool small = false;

  bool has_plain_range() const { return input_deviation == 1 && weight_deviation == 0 && !uneven_tokens; }
};

// What every operator with a matmul runs, and what those that take expert ids add. `phase` differs between
// operators, so that together they run more combinations.
std::vector<Setting> matmul_settings(size_t phase);
std::vector<Setting> bank_settings(size_t phase);
// Activations, mixed formats and the range of gated products.
std::vector<Setting> gated_settings(size_t phase);

using Builder = std::function<void(Problem&, const Setting&)>;

// The parts of a Setting that an operator uses, and so names.
enum class Uses { matrix, bank, gate_up, experts };
void add_case(Cases& cases, const char* operation, Uses uses, const Setting& setting, Builder build,
              const std::string& suffix = "");
void add_cases(Cases& cases, const char* operation, Uses uses,
               std::initializer_list<std::vector<Setting>> lists, void (*build)(Problem&, const Setting&));
// For an operator that names its own cases. The layout is added to the name.
void add_named_case(Cases& cases, const std::string& name, const Setting& setting, Builder build);

HostTensor make_ids(Problem& problem, const Setting& setting);

// Each adds arguments to the problem.
void add_activations(Problem& problem, Tensor& x, const Setting& setting, bool per_slot = false);
void add_weights(Problem& problem, Tensor& weight, const Setting& setting, Type format,
                 std::initializer_list<int64_t> shape, float deviation);
void add_bias(Problem& problem, Tensor& bias, const Setting& setting, std::initializer_list<int64_t> shape);
void add_scales(Problem& problem, Tensor& scales, const Setting& setting, int64_t matrices);
void add_gate_up(Problem& problem, GateUp& gate_up, const Setting& setting);
void add_experts(Problem& problem, Experts& experts, const Setting& setting);
void add_hidden_output(Problem& problem, Tensor& out, const Tensor& x, const Setting& setting);

// The format itself if its blocks divide the row, and otherwise one whose blocks do.
Type fitting_format(Type format, int64_t columns);

}  // namespace gatefuse::conformance
