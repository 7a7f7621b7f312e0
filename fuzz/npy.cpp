#include "npy.h"

#include "property.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace gatefuse;
  fuzz::allow_refusal([&] {
    const cli::NpyArray array = cli::parse_npy(std::as_bytes(std::span(data, size)));
    size_t values = 1;
    for (const int64_t length : array.shape) {
      fuzz::require(length >= 0, "no size is negative");
      values *= length;
    }
    fuzz::require(values == array.values.size(), "the values fill the shape");
    fuzz::require(values <= size / 2, "every value was in the file");
  });
  return 0;
}
