#include "chain/chain_choice.h"

#include <algorithm>
#include <cmath>

#include "formats/formats.h"
#include "layer_text.h"
#include "text.h"

namespace gatefuse::cli {
namespace {

constexpr int64_t max_layers = 256;
constexpr double cache_multiple = 4;  // of the weights that one pass of the chain reads

// Means over the layers.
struct LayerSize {
  double whole = 0;
  double active = 0;  // expected, under uniform routing
};

LayerSize layer_size(const Chain& chain, int64_t tokens) {
  LayerSize size;
  const auto layers = static_cast<double>(chain.blocks.size());
  for (const weights::MoeBlock& block : chain.blocks) {
    const auto experts = static_cast<double>(block.weights.experts.count());
    const double idle = std::pow(1 - block.weights.routing.top_k / experts, static_cast<double>(tokens));
    size.whole += bytes_read(block.weights, experts) / layers;
    size.active += bytes_read(block.weights, experts * (1 - idle)) / layers;
  }
  return size;
}

// 16 layers on a GPU and 6 on a CPU; fewer where layers are far larger than the headline's, and more where
// the cache is large. An even number, since the types alternate.
int64_t choose_layers(const LayerSize& size, const DeviceInfo& device, int copies) {
  constexpr double large_layer = 400e6;
  const double usual = (device.host_memory ? 6 : 16) * std::min(large_layer / size.whole, 1.0);
  const double past_cache = cache_multiple * static_cast<double>(device.cache_bytes) / size.active;
  double layers = std::min(2 * std::ceil(std::max(usual, past_cache) / 2), double{max_layers});
  if (device.memory_bytes != 0) {
    layers = std::min(layers, 0.6 * static_cast<double>(device.memory_bytes) / (copies * size.whole));
  }
  const auto count = static_cast<int64_t>(layers);
  return std::max<int64_t>(count - count % 2, 1);
}

}  // namespace

std::vector<Option> ChainChoice::options() {
  std::vector<std::string> names;
  for (const Shape& preset : shapes()) names.emplace_back(preset.name);
  std::vector<Option> all{
      {"FILE", "FILE", "A GGUF file whose MoE layers make the chain", &path},
      {.name = "--shape",
       .value = "NAME",
       .help = "Random weights in the shape of " + joined(names) + " (default: the first)",
       .target = &shape,
       .choices = names,
       .excludes = "FILE"}};
  device.declare(all);
  arithmetic.declare(all);
  all.insert(
      all.end(),
      {{"--tokens", "N,...", "The batch sizes to time (default: 1,8,64)", &tokens, 1, max_tokens},
       {.name = "--types",
        .value = "NAME,...",
        .help = "Time a chain in each of these formats; `all` is every quantized one",
        .target = &types,
        .excludes = "FILE"},
       {"--layers", "N", "Blocks in the chain (default: enough to defeat the cache)", &layers, 1, max_layers},
       {"--skew", "S", "0 routes about uniformly (default); 1 is strongly skewed", &skew, 0, 100},
       {"--seconds", "S", "Time spent on each measurement (default: 0.3)", &seconds, 0, 3600},
       {"--samples", "N", "Output rows checked against the reference (default: 12)", &samples, 1, 4096},
       {"--json", "", "Print JSON", &json}});
  return all;
}

std::vector<std::optional<Type>> ChainChoice::formats() const {
  std::vector<std::optional<Type>> list;
  for (const std::string& name : types) {
    const size_t before = list.size();
    const TypeInfo* named = find_type(name);
    for (const Type type : formats::decodable_types) {
      if (name == "all" ? !is_float(type) : named != nullptr && named->type == type) list.emplace_back(type);
    }
    if (list.size() == before)
      fail(Status::invalid_argument,
           "--types: expected a format that `gatefuse formats` says runs, or all, got '", name, "'");
    const Shape& sizes = find_shape(shape);
    for (const std::optional<Type>& type : list) {
      const TypeInfo& info = type_info(type.value_or(Type::f32));
      if (sizes.hidden % info.block_values != 0 || sizes.ffn % info.block_values != 0)
        fail(Status::invalid_argument, "--types: the rows of ", shape, " are not whole blocks of ",
             info.name);
    }
  }
  if (list.empty()) list.emplace_back();
  return list;
}

Chain ChainChoice::open(const DeviceInfo& info, std::optional<Type> format, int copies) const {
  Shape sizes = find_shape(shape);
  if (format) sizes.format = format;

  const int64_t fewest_tokens = std::ranges::min(tokens);
  Chain chain = path ? load_chain(*path, {}, layers != 0 ? layers : max_layers) : make_chain(sizes, 2);
  const LayerSize size = layer_size(chain, fewest_tokens);
  int64_t count = layers != 0 ? layers : choose_layers(size, info, copies);
  if (path) {
    const int64_t available = std::ssize(chain.blocks);
    if (layers > available) {
      fail(Status::invalid_argument, "--layers: expected at most the file's ", available, ", got ", layers);
    }
    count = std::min(count, available);
    chain.blocks.resize(count);
  } else {
    const double needed = size.whole * static_cast<double>(count * copies);
    if (info.memory_bytes != 0 && needed > static_cast<double>(info.memory_bytes)) {
      fail(Status::out_of_memory, "the weights of ", count_text(count, "layer"), " need ", bytes_text(needed),
           ", and ", info.name, " has ", bytes_text(info.memory_bytes),
           "; give fewer --layers or a smaller --shape");
    }
    chain = make_chain(sizes, count);
  }
  const double active = size.active * static_cast<double>(count);
  if (active < cache_multiple * static_cast<double>(info.cache_bytes)) {
    print_warning(join_text("at ", count_text(fewest_tokens, "token"), " the chain reads ",
                            bytes_text(active), ", under four times the cache of ",
                            bytes_text(info.cache_bytes), ", so a whole model may be slower"));
  }
  return chain;
}

void ChainChoice::print(const Chain& chain, const DeviceInfo& info) const {
  const int64_t count = std::ssize(chain.blocks);
  print_field("chain",
              join_text(count_text(count, "block"), " of ", chain.name, ", ",
                        bytes_text(layer_size(chain, 1).whole * static_cast<double>(count)),
                        chain.file ? "" : " of random weights", skew != 0 ? join_text(", skew ", skew) : ""));
  print_layers(chain.weights());
  print_field("device", device_text(info) + ", " + arithmetic.text());
}

}  // namespace gatefuse::cli
