// One run of a shader over a grid, as the operators describe it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace gatefuse::vulkan {

// A multiple of 256, which is the most alignment that a device may ask for.
inline constexpr size_t most_argument_bytes = 1280;
inline constexpr uint32_t format_constant = 8;  // the first of those in decoder.glsl

struct Kernel {
  std::string_view shader;
  // By their ids in the shader. 0 and 1 are the threads of a workgroup.
  std::array<uint32_t, 22> constants{};
  uint32_t subgroup = 0;  // the size of full subgroups, if the shader depends on it

  auto operator<=>(const Kernel&) const = default;
};

struct Launch {
  Kernel kernel;
  std::vector<std::byte> arguments;
  uint32_t groups = 0;
  double group_work = 0;  // roughly the arithmetic of one workgroup, in f32 operations or their time
  bool waits = true;      // false if it is independent of everything since the last launch that waited
  const char* stage = "";
};

}  // namespace gatefuse::vulkan
