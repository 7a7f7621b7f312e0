// What an operator describes its launches with. Planning runs the same code, and drops them.
#pragma once

#include <functional>

#include "backends/vulkan/capabilities.h"
#include "backends/vulkan/codebooks.h"
#include "backends/vulkan/launch.h"
#include "backends/vulkan/shaders/arguments.h"
#include "device/arena.h"
#include "ops/activation.h"

namespace gatefuse::vulkan {

class Launcher {
 public:
  // Gets every view that a shader will use, and throws if the device cannot reach it.
  using Inspector = std::function<void(const Tensor&)>;

  Launcher(const Capabilities& device, KernelSet kernel_set, Arena memory, Inspector inspector = {})
      : capabilities(device), set(kernel_set), arena(memory), inspector_(std::move(inspector)) {}

  View view(const Tensor& tensor) const;
  Wide codebook_of(Type type) const {
    const std::optional<uint32_t> offset = codebook_offset(type);
    return offset && codebooks ? codebooks() + *offset : 0;
  }
  void begin_stage(const char* name) { stage_ = name; }
  // The next launch may run at the same time as the last one.
  void alongside() { waits_ = false; }

  template <class Arguments>
  void launch(const Kernel& kernel, const Arguments& arguments, int64_t groups, double group_work) {
    static_assert(sizeof(Arguments) <= most_argument_bytes);
    add(kernel, {reinterpret_cast<const std::byte*>(&arguments), sizeof(arguments)}, groups, group_work);
  }

  // A workgroup's size for this many pieces of work: a power of two from 64 on.
  uint32_t threads_for(int64_t pieces, uint32_t most) const;

  const Capabilities& capabilities;
  const KernelSet set;
  Arena arena;
  std::function<Wide()> codebooks;  // gives the address of codebook_words(); a plan needs none
  std::function<Wide()> counters;   // and of most_counters words that are 0 between launches
  std::vector<Launch> launches;

 private:
  void add(const Kernel& kernel, std::span<const std::byte> arguments, int64_t groups, double group_work);

  Inspector inspector_;
  const char* stage_ = "";
  bool waits_ = true;
};

inline constexpr int64_t most_counters = 16384;

// What moving one value through memory counts as, in Launch::group_work.
inline constexpr double value_work = 64;

// `constants` start at id 2.
Kernel make_kernel(std::string_view shader, uint32_t threads, std::initializer_list<uint32_t> constants = {});
// Sets the constants of decoder.glsl, for reading these views of one format.
void set_format(Kernel& kernel, const Tensor& first, const Tensor& second = {});

// See decoder.glsl.
inline constexpr size_t pair_distance_constant = 19;
inline uint32_t pair_distance(Type type) {
  if (type == Type::q4_k || type == Type::q5_k) return 1;
  return type == Type::q2_k || type == Type::q3_k || type == Type::q6_k ? 2 : 0;
}

// Whether these views suit a plain call (see common.glsl). Of `singly` the shader reads no quads.
bool is_plain(std::initializer_list<View> by_quads, std::initializer_list<View> singly);
// Whether all that follows a matmul's sums does.
bool has_plain_end(const MatmulArguments& arguments);
inline constexpr size_t plain_constant = 16;

// The largest power of two up to 16 that divides the address of every row.
uint32_t alignment_of(const Tensor& tensor);
// Throws Status::unsupported from 2^31 on.
uint32_t narrow(int64_t count);
// The same data with axes of one entry in front. An argument that was left out stays so.
Tensor with_rank(Tensor tensor, int rank);
// A vector [T] as [T, 1].
Tensor column_of(const Tensor& vector);
Gating gating_of(const Activation& activation);

inline Wide address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

}  // namespace gatefuse::vulkan
