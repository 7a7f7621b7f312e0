// The tile kernels: which one takes a format, and in what shape.
#pragma once

#include "backends/vulkan/launcher.h"

namespace gatefuse::vulkan {

inline constexpr uint32_t fewest_tile_tokens = 16;
inline constexpr double matrix_speed = 8;           // as Tile::speed
inline constexpr size_t half_decode_constant = 15;  // see half_weights.glsl

struct Tile {
  Kernel kernel;
  uint32_t rows;
  double speed;        // relative to f32 arithmetic
  uint32_t turns = 1;  // workgroups that share the tokens
};

inline bool has_halves(uint32_t form) { return form != form_floats && form != form_bytes; }

// Whether threads can decode these weights into their own elements of a matrix.
bool is_direct(const Launcher& launcher, Type weight);
// The form in which a set on cooperative matrices takes the activations for these weights.
uint32_t matrix_form(const Launcher& launcher, Type weight);
// The tokens of a tile. All forms of a kernel set take the same, since they share one sort.
uint32_t tile_tokens_for(const Launcher& launcher, int64_t slots, int64_t experts);
Tile tile_of(const Launcher& launcher, uint32_t form, Type weight, uint32_t tokens);
// Sets the constants of tile_frame.glsl.
void set_tile_end(Kernel& kernel, MatmulArguments arguments);

}  // namespace gatefuse::vulkan
