/* gatefuse: fused kernels for GGUF-quantized Mixture-of-Experts layers. This header is C99.
 *
 * Errors     A function that can fail returns a gf_status, and gf_last_error() gives the reason. Nothing
 *            aborts, prints or falls back to another device.
 * Structs    Zero is the default of every field. A struct that starts with a size grows at its end in later
 *            releases, so start it with GF_INIT or its GF_*_INIT. The other structs never change.
 * Threads    Any function may be called from several threads at once, also on one handle. Calls that may
 *            overlap need workspaces and outputs of their own. Close a handle only when no call uses it.
 * Lifetimes  Handles may be closed in any order, and closing null does nothing.
 */
#ifndef GATEFUSE_GATEFUSE_H
#define GATEFUSE_GATEFUSE_H

#include <stddef.h>
#include <stdint.h>

#include "gatefuse/operators.h"

#define GF_VERSION_MAJOR 0
#define GF_VERSION_MINOR 1
#define GF_VERSION_PATCH 0

#if defined(__GNUC__) && !defined(_WIN32)
#define GF_API __attribute__((visibility("default")))
#else
#define GF_API
#endif

/* gf_execution execution = GF_INIT(gf_execution); */
#ifdef __cplusplus
#define GF_INIT(type) gf_sized_<type>()
extern "C++" template <class Struct>
constexpr Struct gf_sized_() {
  Struct value{};
  value.size = sizeof(Struct);
  return value;
}
extern "C" {
#else
#define GF_INIT(type) \
  { .size = sizeof(type) }
#endif

/* ---- Errors, version and types ---- */

typedef int32_t gf_status;
enum {
  GF_OK = 0,
  GF_INVALID_ARGUMENT = 1,
  GF_UNSUPPORTED = 2, /* a valid request that this build or device cannot serve */
  GF_OUT_OF_MEMORY = 3,
  GF_DEVICE_ERROR = 4,
  GF_IO_ERROR = 5,
  GF_BAD_FILE = 6,
  GF_INTERNAL_ERROR = 7
};

/* Why the calling thread's last failed call failed. Never null; the next failure overwrites it. */
GF_API const char* gf_last_error(void);
/* The library's own version, such as "0.1.0". */
GF_API const char* gf_version(void);
/* "Q4_K"; null for an unknown type. */
GF_API const char* gf_type_name(gf_type type);
/* The bytes of a row of this many values; -1 for an unknown type, or a count that is not whole blocks. */
GF_API int64_t gf_row_bytes(gf_type type, int64_t values);

/* ---- Devices ---- */

typedef struct gf_device gf_device;

typedef struct gf_device_options {
  uint32_t size;
  int32_t threads;        /* CPU only; 0 takes all that the process may use */
  const char* kernel_set; /* such as "portable"; null leaves the choice to the device */
  /* CPU only, optional: the caller's own thread pool, in place of threads that the device would start. It
   * calls task(argument) up to `threads` times, on any threads, and returns when those calls have returned.
   * The calls share the work out among themselves and never wait for each other. */
  void (*run_in_parallel)(void* user, int32_t threads, void (*task)(void* argument), void* argument);
  void* user;
} gf_device_options;

/* Its strings live until the device is closed. */
typedef struct gf_device_info {
  uint32_t size;
  int32_t host_memory; /* whether operators take ordinary host pointers */
  const char* name;
  const char* description; /* the hardware */
  const char* kernel_set;  /* the one in use */
  int64_t threads;
  size_t memory_bytes;
} gf_device_info;

/* The names of the devices present, best first. They live as long as the library. */
GF_API gf_status gf_device_list(const char* const** names, size_t* count);
/* `name` is "cpu", "cuda", "vulkan" or "reference", with an optional index as in "cuda:1". Null or "auto" is
 * the best one. `options` may be null. */
GF_API gf_status gf_device_open(const char* name, const gf_device_options* options, gf_device** device);

/* Features that an engine has enabled beyond bufferDeviceAddress, which it must. Each allows a kernel set. */
enum {
  GF_VULKAN_DOT = 1,   /* shaderIntegerDotProduct */
  GF_VULKAN_MATRIX = 2 /* cooperativeMatrix, shaderFloat16, vulkanMemoryModel, vulkanMemoryModelDeviceScope,
                          subgroupSizeControl and computeFullSubgroups */
};

typedef struct gf_vulkan_handles {
  uint64_t size;
  void* instance;                       /* a VkInstance of Vulkan 1.2 or later */
  void* physical_device;                /* VkPhysicalDevice */
  void* device;                         /* VkDevice */
  void* queue;                          /* a VkQueue that can compute */
  uint32_t queue_family;                /* the index of its family */
  uint32_t features;                    /* GF_VULKAN_* */
  void (*get_instance_proc_addr)(void); /* vkGetInstanceProcAddr, cast; null takes the system loader's */
} gf_vulkan_handles;

/* Works on an engine's own Vulkan device, which must outlive it. A tensor's data is then a buffer's device
 * address. Calls submit to the queue, so no other thread may use that during one. */
GF_API gf_status gf_device_open_vulkan(const gf_vulkan_handles* handles, const gf_device_options* options,
                                       gf_device** device);

/* Also releases the memory and streams that were made through it. Wait for queued work first. */
GF_API void gf_device_close(gf_device* device);
GF_API gf_status gf_device_describe(const gf_device* device, gf_device_info* info);

/* Memory and streams, for callers without a CUDA toolkit; cudaMalloc's and cudaStreamCreate's serve as well.
 * A null stream is the default one. 0 bytes give null, and so does a stream of a device that has none. */
GF_API gf_status gf_memory_allocate(gf_device* device, size_t bytes, void** memory);
GF_API gf_status gf_memory_free(gf_device* device, void* memory);
/* Copies are ordered on the stream, and complete on return. */
GF_API gf_status gf_memory_upload(gf_device* device, void* to, const void* from, size_t bytes, void* stream);
GF_API gf_status gf_memory_download(gf_device* device, void* to, const void* from, size_t bytes,
                                    void* stream);
GF_API gf_status gf_stream_create(gf_device* device, void** stream);
GF_API gf_status gf_stream_destroy(gf_device* device, void* stream);
GF_API gf_status gf_stream_synchronize(gf_device* device, void* stream);

/* ---- Running the operators of operators.h ---- */

typedef struct gf_plan {
  uint64_t size;
  size_t workspace_bytes; /* also serves the same call with fewer tokens */
  const char* kernel;     /* a name for logs, which lives as long as the device */
} gf_plan;

typedef struct gf_execution {
  uint64_t size;
  void* stream;    /* a cudaStream_t on CUDA */
  void* workspace; /* device memory, at any alignment and with any contents */
  size_t workspace_bytes;
} gf_execution;

/* Whether the device serves this call (GF_OK or GF_UNSUPPORTED), and with what workspace. It looks at shapes,
 * strides, types and options, but at no address. `plan` may be null. */
GF_API gf_status gf_query(const gf_device* device, const gf_operator* call, gf_plan* plan);
/* Queues the call on the stream; on the CPU it is done on return. It allocates no device memory and never
 * waits for a GPU, so a CUDA graph can capture it. The structs are not kept. `execution` may be null. */
GF_API gf_status gf_run(gf_device* device, const gf_operator* call, const gf_execution* execution);

typedef struct gf_recording gf_recording;

/* Checks and records a chain of calls that share one workspace, and runs nothing. On CUDA the stream must not
 * be null. The addresses are kept, and what they hold may change between replays. */
GF_API gf_status gf_record(gf_device* device, const gf_operator* const* calls, size_t count,
                           const gf_execution* execution, gf_recording** recording);
/* Queues the whole chain on its stream, as one command buffer or CUDA graph. */
GF_API gf_status gf_replay(gf_recording* recording);
GF_API void gf_recording_close(gf_recording* recording);

/* ---- GGUF files ---- */

typedef struct gf_gguf gf_gguf;
typedef struct gf_weights gf_weights;

/* Bytes of the file as they are: no NUL follows, and they may hold control characters. */
typedef struct gf_bytes {
  const char* data;
  size_t length;
} gf_bytes;

typedef int32_t gf_value_type;
enum {
  GF_VALUE_U8 = 0,
  GF_VALUE_I8 = 1,
  GF_VALUE_U16 = 2,
  GF_VALUE_I16 = 3,
  GF_VALUE_U32 = 4,
  GF_VALUE_I32 = 5,
  GF_VALUE_F32 = 6,
  GF_VALUE_BOOL = 7,
  GF_VALUE_STRING = 8,
  GF_VALUE_ARRAY = 9,
  GF_VALUE_U64 = 10,
  GF_VALUE_I64 = 11,
  GF_VALUE_F64 = 12
};

typedef struct gf_value {
  gf_value_type type;
  gf_value_type element_type; /* of an array */
  int64_t count;              /* of an array's elements */
  int64_t integer;            /* an integer or a bool; cast a U64 back to uint64_t */
  double number;              /* a float or an integer */
  gf_bytes bytes;             /* a string's text, or an array's encoding */
} gf_value;

/* Maps a file, or all of a split model given any part. What it hands out lives until it is closed. */
GF_API gf_status gf_gguf_open(const char* path, gf_gguf** file);
GF_API void gf_gguf_close(gf_gguf* file);

/* Keys and tensors are numbered from 0. Finding gives -1 for a name that is absent. Outputs may be null. */
GF_API int64_t gf_gguf_key_count(const gf_gguf* file);
GF_API int64_t gf_gguf_find_key(const gf_gguf* file, const char* key);
GF_API gf_status gf_gguf_value(const gf_gguf* file, int64_t index, gf_bytes* key, gf_value* value);
/* Reaching a string takes time that grows with `first`, so read many in one call. */
GF_API gf_status gf_gguf_elements(const gf_value* array, int64_t first, int64_t count, gf_value* elements);
GF_API int64_t gf_gguf_tensor_count(const gf_gguf* file);
GF_API int64_t gf_gguf_find_tensor(const gf_gguf* file, const char* name);
/* A read-only host view. A tensor of an unknown type has its shape and its type's number, but null data. */
GF_API gf_status gf_gguf_tensor(const gf_gguf* file, int64_t index, gf_bytes* name, gf_tensor* tensor);

/* Counts the layers that have experts, and writes the first `capacity` of their numbers. */
GF_API gf_status gf_gguf_moe_layers(const gf_gguf* file, int32_t* layers, size_t capacity, size_t* count);

enum { GF_FIRST_MOE_LAYER = -1 };
enum { GF_LOAD_BLOCK = 1 /* with the norm and the residual */ };

/* Overwrites `call`, which GF_MOE_LAYER_INIT started, with a layer's weights and options; then set its x and
 * out. The CPU uses the weights as mapped and other devices get one upload. `weights` keeps them alive. */
GF_API gf_status gf_gguf_load_moe(const gf_gguf* file, int32_t layer, uint32_t flags, gf_device* device,
                                  gf_moe_layer* call, gf_weights** weights);
GF_API void gf_weights_close(gf_weights* weights);

#ifdef __cplusplus
}
#endif
#endif
