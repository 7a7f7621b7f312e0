// Reads an operator's Python arguments by its list of fields, and gives its results' shapes.
#include "operators.h"

namespace gatefuse::python {
namespace {

struct Reader {
  Arguments& given;

  void operator()(const Field& field, Tensor& tensor) const {
    const char* name = field.python_name;
    if (field.has(Field::any_stride)) return given.table(name, tensor);
    if (!field.has(Field::output))
      return given.array(name, tensor, is_updated(field) ? Access::update : Access::read);
    if (field.has(Field::optional)) given.array(name, tensor, Access::write);
  }
  template <class Option>
  void operator()(const Field& field, Option& option) const {
    if (!field.has(Field::optional) || given.has(field.python_name)) given.option(field.python_name, option);
  }

  bool is_updated(const Field& field) const {
    const auto is_given = [&](const char* name) { return name != nullptr && given.has(name); };
    if (field.has(Field::updated) &&
        (field.updated_with == nullptr || is_given(field.updated_with) || is_given(field.or_with)))
      return true;
    return field.name == std::string_view("x") && given.has("out") && given.find("out").is(given.find("x"));
  }
};

void output_like(Arguments& given, Tensor& out, const Tensor& model, Type type) {
  given.output(out, type, std::span(model.shape).first(model.rank));
}
void output_like(Arguments& given, Tensor& out, const Tensor& model) {
  output_like(given, out, model, model.type);
}

// What follows the fields: an operator's results, and the few rules that only Python has.

void finish(Arguments& given, Dequantize& call) { output_like(given, call.out, call.weight, Type::f32); }

void finish(Arguments& given, GatherRows& call) {
  given.lead_with(call.ids);
  given.output(call.out, Type::f32, {call.ids.shape[0], call.weight.shape[1]});
}

void finish(Arguments& given, Linear& call) {
  int64_t rows = 0;
  for (const Projection& projection : call.projections()) rows += projection.weight.shape[0];
  given.output(call.out, call.x.type, {call.x.shape[0], rows});
}

void finish(Arguments& given, Route& call) {
  given.result("ids", call.ids, Type::i32, {call.logits.shape[0], call.routing.top_k});
  given.result("weights", call.weights, Type::f32, {call.logits.shape[0], call.routing.top_k});
}

void finish(Arguments& given, ExpertMatmul& call) {
  given.output(call.out, call.x.type, {call.ids.shape[0], call.ids.shape[1], call.weight.shape[1]});
}

void finish(Arguments& given, TransposedMatmul& call) {
  if (!call.ids) return given.output(call.out, call.x.type, {call.x.shape[0], call.weight.shape[1]});
  given.output(call.out, call.x.type, {call.ids.shape[0], call.ids.shape[1], call.weight.shape[2]});
}

void finish(Arguments& given, ExpertGateUp& call) {
  given.output(call.out, call.x.type, {call.ids.shape[0], call.ids.shape[1], call.gate_up.gate.shape[1]});
}

void finish(Arguments& given, Combine& call) {
  given.output(call.out, call.slots.type, {call.slots.shape[0], call.slots.shape[2]});
}

void finish(Arguments& given, MoeExperts& call) { output_like(given, call.out, call.x); }
void finish(Arguments& given, MoeLayer& call) { output_like(given, call.out, call.x); }

void finish(Arguments& given, ResidualNorm& call) {
  bool norm = true;
  given.option("norm", norm);
  if (norm) return output_like(given, call.out, call.x);
  if (given.has("out")) given.subject("out").refuse("expected it only with norm, got it without");
  if (!call.y) given.subject("y").refuse("expected an array, since norm is off, got None");
}

void finish(Arguments& /*given*/, QkNormRope& /*call*/) {}
void finish(Arguments& given, GatedActivation& call) { output_like(given, call.out, call.gate); }

void finish(Arguments& given, Hadamard& call) {
  given.output(call.out, call.x.type, {call.x.shape[0], call.columns()});
}

void finish(Arguments& given, SplitQkv& call) {
  for (const auto& [name, part] :
       {std::pair{"q_width", &call.q}, {"k_width", &call.k}, {"v_width", &call.v}}) {
    int64_t width = 0;
    given.option(name, width);
    if (width < 0 || width > INT32_MAX / 2)
      given.subject(name).refuse("expected a count of columns, got ", width);
    given.result(name, *part, call.qkv.type, {call.qkv.shape[0], width});
  }
}

void finish(Arguments& given, KvAppend& call) { given.lead_with(call.k); }

void finish(Arguments& given, Attention& call) {
  given.output(call.out, call.q.type, {call.q.shape[0], call.q.shape[1], call.q.shape[2], call.v.shape[3]});
}

void finish(Arguments& given, CachedAttention& call) {
  if (given.has("window") && call.window < 1)
    given.subject("window").refuse("expected at least 1 key, or None, got ", call.window);
  given.output(call.out, call.gate ? Type::f32 : call.q.type,
               {call.q.shape[0], call.q.shape[1], call.v_cache.shape[3]});
}

void finish(Arguments& given, LatentAttention& call) { output_like(given, call.out, call.q); }
void finish(Arguments& given, CausalConv& call) { output_like(given, call.out, call.x); }
void finish(Arguments& given, GatedDelta& call) { output_like(given, call.out, call.v); }

void finish(Arguments& given, StreamNorm& call) { output_like(given, call.out, call.x); }
void finish(Arguments& given, SparseAttention& call) { output_like(given, call.out, call.q); }

void finish(Arguments& given, SelectBlocks& call) {
  if (call.top_k < 1 || call.top_k >= most_chosen_blocks)
    given.subject("top_k").refuse("expected 1 to ", most_chosen_blocks - 1, ", got ", call.top_k);
  given.result("blocks", call.blocks, Type::i32, {call.q.shape[0], call.top_k + 1});
}

void finish(Arguments& given, Sample& call) {
  given.result("tokens", call.tokens, Type::i32, {call.logits.shape[0]});
}

void finish(Arguments& given, AcceptDrafts& call) {
  given.result("rows", call.rows, Type::i32, {call.starts.shape[0]});
  given.result("next_tokens", call.next_tokens, Type::i32, {call.starts.shape[0]});
}

// Calls visit(field, member).
template <class Visit>
void for_fields(Operation& operation, const Visit& visit) {
  const auto without_c = [&](const Field& field, auto& member, auto /*in_c*/) { visit(field, member); };
  std::visit([&](auto& call) { call.fields(without_c); }, operation);
}

template <class... Calls>
constexpr auto one_of_each(std::type_identity<std::variant<Calls...>> /*list*/) {
  return std::array{Operation(Calls{})...};
}

constexpr auto all_operations = one_of_each(std::type_identity<Operation>());

// Describes each field as _native.pyi says.
struct Describer {
  nb::list& fields;

  void operator()(const Field& field, const Tensor& /*tensor*/) const {
    const bool is_result = field.has(Field::output) && !field.has(Field::optional);
    const char* kind = is_result                  ? "result"
                       : field.has(Field::packed) ? "weights"
                       : field.has(Field::cache)  ? "cache"
                                                  : "array";
    add(field, kind, !field.has(Field::optional), nb::none());
  }
  void operator()(const Field& field, const Activation& activation) const {
    add(field, "activation", false, name_of(activation.kind));
  }
  void operator()(const Field& field, const std::optional<float>& /*option*/) const {
    add(field, "float", false, nb::none());
  }
  template <class Option>
  void operator()(const Field& field, const Option& option) const {
    if constexpr (std::is_enum_v<Option>) {
      add(field, "str", false, name_of(option));
    } else {
      const char* kind = std::is_same_v<Option, bool> ? "bool" : std::is_integral_v<Option> ? "int" : "float";
      add(field, kind, field.has(Field::required),
          field.has(Field::optional) ? nb::none() : nb::cast(option));
    }
  }

  template <class Enumeration>
  static nb::str name_of(Enumeration value) {
    return nb::str(names_of(value).at(static_cast<size_t>(value)));
  }
  void add(const Field& field, const char* kind, bool required, nb::handle initial) const {
    const bool written = field.has(Field::updated) || field.has(Field::output);
    fields.append(nb::make_tuple(field.python_name, field.name, kind, required, written, initial));
  }
};

}  // namespace

Operation operation_named(std::string_view name) {
  for (const Operation& operation : all_operations) {
    if (name == operation_name(operation)) return operation;
  }
  fail(Status::invalid_argument, "expected the name of an operator, got '", name, "'");
}

void read_operation(Arguments& given, Operation& operation) {
  for_fields(operation, Reader{given});
  std::visit([&](auto& call) { finish(given, call); }, operation);
}

nb::list describe_fields(std::string_view name) {
  Operation operation = operation_named(name);
  nb::list fields;
  for_fields(operation, Describer{fields});
  return fields;
}

nb::list operation_names() {
  nb::list names;
  for (const Operation& operation : all_operations) names.append(operation_name(operation));
  return names;
}

}  // namespace gatefuse::python
