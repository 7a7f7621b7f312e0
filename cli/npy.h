// NumPy's .npy files, for the input and output of a layer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace gatefuse::cli {

struct NpyArray {
  std::vector<int64_t> shape;  // [H], [T, H] or [B, T, H]
  std::vector<float> values;   // row-major, whatever the file's order
};

// Takes versions 1 to 3, with float16, float32 or float64 in either byte order and either axis order.
// Throws Status::bad_file for anything else, and allocates no more than twice the size of `bytes`.
NpyArray parse_npy(std::span<const std::byte> bytes);

// What precedes row-major float32 values of this shape, in the machine's byte order.
std::string npy_header(std::span<const int64_t> shape);

}  // namespace gatefuse::cli
