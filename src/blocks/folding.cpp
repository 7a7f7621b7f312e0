#include "blocks/folding.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <climits>

#include "base/text.h"

namespace gatefuse::blocks {
namespace {

using Names = std::initializer_list<std::string_view>;

constexpr std::string_view prefix = "prism.hadamard.";
constexpr std::string_view embedding = "token_embd.weight";
constexpr std::string_view head = "output.weight";

bool is_among(std::string_view name, Names names) { return std::ranges::find(names, name) != names.end(); }

template <class... Parts>
[[noreturn]] void refuse(const gguf::File& file, Status status, std::string_view key, const Parts&... parts) {
  fail(status, file.label(), ": key ", in_quotes(join_text(prefix, key)), parts...);
}

const gguf::Value& required(const gguf::File& file, const char* key) {
  const gguf::Value* value = file.find_value(join_text(prefix, key));
  if (value == nullptr) refuse(file, Status::bad_file, key, " is missing");
  return *value;
}

bool flag(const gguf::File& file, const char* key) {
  return file.boolean(join_text(prefix, key)).value_or(false);
}

std::string_view choice(const gguf::File& file, const char* key, Names known) {
  const gguf::Value& value = required(file, key);
  const std::string_view text = value.text().value_or("");
  if (is_among(text, known)) return text;
  std::string expected;
  for (const std::string_view one : known)
    expected += join_text(expected.empty() ? "" : " or ", in_quotes(one));
  refuse(file, Status::unsupported, key, ": expected ", expected, ", got ", summary(value));
}

template <class Element>
std::vector<Element> list(const gguf::File& file, const char* key,
                          std::optional<Element> (gguf::Value::*read)() const) {
  constexpr const char* kind = std::is_integral_v<Element> ? "integers" : "names";
  const gguf::Value& value = required(file, key);
  std::vector<Element> elements;
  for (const gguf::Value& element : value.elements()) {
    if (const auto own = (element.*read)()) elements.push_back(*own);
  }
  if (value.type() != gguf::ValueType::array || elements.size() != value.size())
    refuse(file, Status::bad_file, key, ": expected a list of ", kind, ", got ", summary(value));
  return elements;
}

// N and KIND of blk.N.KIND, or else -1.
std::pair<int, std::string_view> parts_of(std::string_view name) {
  int layer = -1;
  if (!name.starts_with("blk.")) return {layer, name};
  const char* end = name.data() + name.size();
  const char* rest = std::from_chars(name.data() + 4, end, layer).ptr;
  return {layer, {rest, end}};
}

bool may_be_folded(std::string_view name) {
  const auto [layer, kind] = parts_of(name);
  if (layer < 0) return name == head;
  return is_among(kind, {".attn_q.weight", ".attn_k.weight", ".attn_v.weight", ".attn_qkv.weight",
                         ".attn_gate.weight", ".attn_output.weight", ".ffn_gate.weight", ".ffn_up.weight",
                         ".ffn_down.weight", ".ffn_gate_exps.weight", ".ffn_up_exps.weight",
                         ".ffn_down_exps.weight", ".ffn_gate_up_exps.weight", ".ffn_gate_shexp.weight",
                         ".ffn_up_shexp.weight", ".ffn_down_shexp.weight", ".ssm_out.weight"});
}

// Gives the size of the blocks.
int check_transform(const weights::Reader& keys) {
  const gguf::File& file = keys.file();
  const gguf::Value& version = required(file, "version");
  if (version.integer() != 1 && version.integer() != 2)
    refuse(file, Status::unsupported, "version", ": expected 1 or 2, got ", summary(version));
  if ((version.integer() == 2) != flag(file, "tied_output"))
    refuse(file, Status::bad_file, "tied_output", ": expected it to be true in version 2, and only there");
  for (const std::string_view key : file.keys_with(prefix)) {
    if (!is_among(key.substr(prefix.size()),
                  {"version", "tied_output", "block_size", "transform", "axis", "sign_mode", "sign_widths",
                   "sign_values", "weight_names", "inverse_weight_names", "gdn_v_grouped"}))
      weights::refuse_variant(file, key, "an unknown part of a Hadamard transform");
  }
  // The format is defined for these.
  if (!is_among(file.text("general.architecture").value_or(""),
                {"llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next"}))
    weights::refuse_variant(file, join_text(prefix, "version"), "a Hadamard transform in this architecture");
  if (keys.multiplier("residual_scale") != 1)
    weights::refuse_variant(file, keys.key("residual_scale"),
                            "a scaled residual beside a Hadamard transform");
  choice(file, "transform", {"normalized-sylvester-walsh-hadamard"});
  choice(file, "axis", {"input-last-dimension"});
  const gguf::Value& stored = required(file, "block_size");
  const int64_t size = stored.integer().value_or(0);
  if (size < smallest_hadamard_block || size > largest_hadamard_block ||
      !std::has_single_bit(static_cast<uint64_t>(size))) {
    refuse(file, Status::unsupported, "block_size", ": expected a power of two from ",
           smallest_hadamard_block, " to ", largest_hadamard_block, ", got ", summary(stored));
  }
  return static_cast<int>(size);
}

}  // namespace

bool is_folded(const gguf::File& file) { return file.find_value(join_text(prefix, "version")) != nullptr; }

void Transform::emit(const Pass& pass, Linear call) const {
  if (block_size == 0) return pass.program.add(call);
  const Tensor rows = pass.program.value(call.x.shape[0], call.x.columns());
  Tensor x = call.x;
  if (const Tensor norm = std::exchange(call.fusion.norm_weight, {})) {
    pass.program.add(ResidualNorm{.x = x, .out = rows, .weight = norm, .eps = call.fusion.eps});
    x = rows;
  }
  if (key_heads != 0) {
    const Tensor first = x.slice(1, 0, x.columns() / value_heads);
    x = first.repeat(1, key_heads).repeat(2, value_heads / key_heads);
    x.strides[1] = first.row_bytes();
    x.strides[2] = key_heads * first.row_bytes();
  }
  pass.program.add(Hadamard{x, pass.weights[signs], rows, block_size});
  call.x = rows;
  pass.program.add(call);
}

void Transform::emit_inverse(const Pass& pass, const Tensor& rows) const {
  if (block_size != 0) pass.program.add(Hadamard{rows, pass.weights[signs], rows, block_size, true});
}

Folding::Folding(const weights::Reader& keys, weights::Catalog& catalog)
    : file_(keys.file()), catalog_(catalog) {
  if (!is_folded(file_)) return;
  block_size_ = check_transform(keys);
  if (choice(file_, "sign_mode", {"identity", "explicit"}) == "explicit") read_signs();
  constexpr const char* key = "weight_names";
  const bool is_grouped = flag(file_, "gdn_v_grouped");
  for (const std::string_view name : list(file_, key, &gguf::Value::text)) {
    if (!may_be_folded(name))
      refuse(file_, Status::unsupported, key, ": expected weights that can be folded, got ", in_quotes(name));
    Transform transform = transform_of(key, name);
    if (is_grouped && name.ends_with(".ssm_out.weight")) {
      // The delta rule's block checks both against its tensors.
      transform.key_heads = keys.integer("ssm.group_count", 1, INT16_MAX);
      transform.value_heads = keys.integer("ssm.time_step_rank", 1, INT16_MAX);
    }
    add(name, transform);
  }
  if (folded_.empty()) refuse(file_, Status::bad_file, key, ": expected at least one name");
  read_embedding(flag(file_, "tied_output"));
}

void Folding::read_signs() {
  const std::vector<int64_t> values = list(file_, "sign_values", &gguf::Value::integer);
  if (!std::ranges::all_of(values, [](int64_t value) { return value == 1 || value == -1; }))
    refuse(file_, Status::bad_file, "sign_values", ": expected only 1 and -1");
  std::span rest(values);
  for (const int64_t width : list(file_, "sign_widths", &gguf::Value::integer)) {
    if (width <= 0 || width % block_size_ != 0 || width > std::ssize(rest) || signs_.contains(width)) {
      refuse(file_, Status::bad_file, "sign_widths", ": expected distinct multiples of ", block_size_,
             " that add up to the ", values.size(), " signs, got ", width);
    }
    signs_[width] = catalog_.add_constant(std::vector<float>(rest.begin(), rest.begin() + width));
    rest = rest.subspan(width);
  }
  if (signs_.empty() || !rest.empty())
    refuse(file_, Status::bad_file, "sign_widths", ": expected at least one, and a sum of ", values.size());
}

void Folding::read_embedding(bool is_tied) {
  constexpr const char* key = "inverse_weight_names";
  if (file_.find_value(join_text(prefix, key)) != nullptr) {
    for (const std::string_view name : list(file_, key, &gguf::Value::text)) {
      if (name != embedding || lookup_)
        refuse(file_, Status::unsupported, key, ": expected only ", in_quotes(embedding), ", once, got ",
               in_quotes(name));
      lookup_ = transform_of(key, name);
    }
  }
  if (is_tied != (lookup_ && file_.find_tensor(head) == nullptr)) {
    refuse(file_, Status::bad_file, "tied_output",
           ": expected it to be true if the embedding is folded and there is no ", in_quotes(head),
           ", and only then");
  }
  if (is_tied) add(embedding, lookup_);
}

Transform Folding::transform_of(const char* key, std::string_view name) const {
  const gguf::TensorInfo* tensor = file_.find_tensor(name);
  if (tensor == nullptr) refuse(file_, Status::bad_file, key, ": the file has no tensor ", in_quotes(name));
  const int64_t width = file_.view(*tensor).columns();
  if (width % block_size_ != 0)
    refuse(file_, Status::bad_file, "block_size", ": expected a divisor of the ", width, " columns of ",
           in_quotes(name));
  if (signs_.empty()) return {block_size_};
  if (!signs_.contains(width))
    refuse(file_, Status::bad_file, "sign_widths", ": expected the ", width, " columns of ", in_quotes(name),
           " among them");
  return {block_size_, signs_.at(width)};
}

void Folding::add(std::string_view name, const Transform& transform) {
  const Tensor whole = file_.view(*file_.find_tensor(name));
  if (!folded_.try_emplace(whole.at(), Folded{name, whole.at() + whole.bytes(), transform}).second)
    refuse(file_, Status::bad_file, "weight_names", ": expected each weight once, got ", in_quotes(name),
           " again");
}

Folding::Folded* Folding::find(const Tensor& weight) {
  const auto next = folded_.upper_bound(weight.at());
  if (!weight || next == folded_.begin()) return nullptr;
  Folded& candidate = std::prev(next)->second;
  return std::less<>()(weight.at(), candidate.end) ? &candidate : nullptr;
}

Transform Folding::before(const Tensor& weight) {
  Folded* folded = find(weight);
  if (folded == nullptr) return {};
  folded->is_applied = true;
  return folded->transform;
}

MoeFolds Folding::before(const MoeWeights& layer) {
  const auto fold = [&](const Tensor& weight) {
    const Transform transform = before(weight);
    return Fold{transform.block_size, catalog_[transform.signs]};
  };
  const auto fold_both = [&](const Tensor& gate, const Tensor& up) {
    if (fold(gate).block_size != fold(up).block_size) {
      refuse(file_, Status::unsupported, "weight_names",
             ": expected the gate and up weights together, got only ",
             in_quotes(find(find(gate) != nullptr ? gate : up)->name));
    }
    return fold(gate);
  };
  const GateUp& pair = layer.experts.gate_up;
  return {fold_both(pair.gate, pair.up), fold(layer.experts.down),
          fold_both(layer.shared.gate, layer.shared.up), fold(layer.shared.down)};
}

void Folding::refuse_unapplied(int layers) const {
  for (const auto& [start, folded] : folded_) {
    if (!folded.is_applied && parts_of(folded.name).first < layers)
      refuse(file_, Status::unsupported, "weight_names", ": no transform can be put before ",
             in_quotes(folded.name));
  }
}

}  // namespace gatefuse::blocks
