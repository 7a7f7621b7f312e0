// The layouts of DLPack 1, the standard by which array libraries lend each other memory.
#pragma once

#include <cstdint>

namespace gatefuse::python::dlpack {

enum class DeviceType : int32_t { cpu = 1, cuda = 2, cuda_host = 3, vulkan = 7, cuda_managed = 13 };
enum class Code : uint8_t { integer = 0, unsigned_integer = 1, floating = 2, bfloat = 4, other = 255 };

struct Version {
  uint32_t major;
  uint32_t minor;
};

struct Element {
  Code code;
  uint8_t bits;
  uint16_t lanes = 1;

  bool operator==(const Element&) const = default;
  int64_t bytes() const { return bits / 8; }
};

struct Tensor {
  void* data;
  DeviceType device_type;
  int32_t device_index;
  int32_t rank;
  Element element;
  int64_t* shape;
  int64_t* strides;  // in elements; null if dense
  uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char* capsule = "dltensor";
  static constexpr const char* used_capsule = "used_dltensor";
  Tensor tensor;
  void* context;
  void (*release)(Legacy*);
};

inline constexpr uint64_t read_only_flag = 1;
inline constexpr uint64_t copied_flag = 2;

struct Versioned {
  static constexpr const char* capsule = "dltensor_versioned";
  static constexpr const char* used_capsule = "used_dltensor_versioned";
  Version version;
  void* context;
  void (*release)(Versioned*);
  uint64_t flags;
  Tensor tensor;
};

// What a library such as PyTorch offers to compiled code. Each function gives 0 on success.
struct Exchange {
  Version version;
  const Exchange* previous;
  int (*allocate)(Tensor* prototype, Versioned** tensor, void* context,
                  void (*report)(void* context, const char* kind, const char* message));
  void* borrow;
  void* wrap;
  int (*peek)(void* object, Tensor* tensor);  // optional; the description lasts until Python runs again
  int (*current_stream)(DeviceType type, int32_t index, void** stream);
};

}  // namespace gatefuse::python::dlpack
