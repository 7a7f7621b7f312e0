/* What the two transformer blocks share: options, tensors from a GGUF file, and running a call. */
#ifndef EXAMPLES_BLOCK_H
#define EXAMPLES_BLOCK_H

#include <gatefuse/gatefuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct Block {
  gf_gguf* file;
  gf_device* device; /* closing it releases all the memory below */
  const char* output_path;
  gf_execution execution;
  gf_precision precision;
  int32_t situ;
} Block;

static inline void stop(const char* problem, const char* subject) {
  fprintf(stderr, "%s%s\n", problem, subject);
  exit(1);
}

static inline void check(gf_status status) {
  if (status != GF_OK) stop(gf_last_error(), "");
}

static inline Block open_block(int argc, char** argv, const char* usage) {
  if (argc < 3) stop("usage: ", usage);
  Block block = {.output_path = argv[2], .execution = GF_INIT(gf_execution)};
  const char* device = "auto";
  for (int index = 3; index < argc; ++index) {
    const char* option = argv[index];
    if (strcmp(option, "--device") == 0 && index + 1 < argc) {
      device = argv[++index];
    } else if (strcmp(option, "--exact") == 0) {
      block.precision = GF_PRECISION_EXACT;
    } else if (strcmp(option, "--situ") == 0 && strstr(usage, option) != NULL) {
      block.situ = 1;
    } else {
      stop("usage: ", usage);
    }
  }
  check(gf_gguf_open(argv[1], &block.file));
  check(gf_device_open(device, NULL, &block.device));
  return block;
}

/* Gives a dense tensor its strides, and returns its size in bytes. */
static inline size_t lay_out(gf_tensor* tensor) {
  int64_t bytes = gf_row_bytes(tensor->type, tensor->shape[tensor->rank - 1]);
  for (int axis = tensor->rank - 2; axis >= 0; --axis) {
    tensor->strides[axis] = bytes;
    bytes *= tensor->shape[axis];
  }
  return (size_t)bytes;
}

static inline gf_tensor allocate(const Block* block, gf_tensor tensor) {
  check(gf_memory_allocate(block->device, lay_out(&tensor), &tensor.data));
  return tensor;
}

static inline gf_tensor halves(const Block* block, int64_t rows, int64_t columns) {
  return allocate(block, (gf_tensor){NULL, GF_F16, 2, {rows, columns}, {0}});
}

/* Copies a tensor of the file to the device. Packed weights stay packed. */
static inline gf_tensor load(const Block* block, const char* name) {
  const int64_t index = gf_gguf_find_tensor(block->file, name);
  gf_tensor stored = {0};
  if (index >= 0) check(gf_gguf_tensor(block->file, index, NULL, &stored));
  if (stored.data == NULL || lay_out(&stored) == 0) stop("the file has no usable tensor ", name);
  gf_tensor tensor = allocate(block, stored);
  check(gf_memory_upload(block->device, tensor.data, stored.data, lay_out(&tensor), NULL));
  return tensor;
}

/* The same memory in another dense shape. */
static inline gf_tensor reshape(gf_tensor tensor, int32_t rank, const int64_t* shape) {
  gf_tensor result = {tensor.data, tensor.type, rank, {0}, {0}};
  memcpy(result.shape, shape, rank * sizeof(int64_t));
  if (lay_out(&result) != lay_out(&tensor)) stop("the shapes of the file's tensors do not agree", "");
  return result;
}

/* One of `count` equal parts along an axis: a view, with no copy. */
static inline gf_tensor part(gf_tensor tensor, int axis, int64_t index, int64_t count) {
  tensor.shape[axis] /= count;
  const int64_t stride = axis + 1 < tensor.rank ? tensor.strides[axis] : gf_row_bytes(tensor.type, 1);
  tensor.data = (char*)tensor.data + index * tensor.shape[axis] * stride;
  return tensor;
}

/* An engine would ask for all workspaces beforehand, and keep the largest. */
static inline void run(Block* block, const gf_operator* call) {
  gf_plan plan = GF_INIT(gf_plan);
  check(gf_query(block->device, call, &plan));
  if (plan.workspace_bytes > block->execution.workspace_bytes) {
    check(gf_memory_allocate(block->device, plan.workspace_bytes, &block->execution.workspace));
    block->execution.workspace_bytes = plan.workspace_bytes;
  }
  check(gf_run(block->device, call, &block->execution));
}

static inline gf_tensor linear(Block* block, gf_tensor x, const char* weight_name) {
  gf_linear call = GF_LINEAR_INIT;
  call.x = x;
  call.weight = load(block, weight_name);
  call.out = halves(block, x.shape[0], call.weight.shape[0]);
  call.precision = block->precision;
  run(block, &call.op);
  return call.out;
}

/* Saves the result's bare values, which is the first time that anything leaves the device. */
static inline void close_block(Block* block, gf_tensor result) {
  const size_t bytes = lay_out(&result);
  void* values = malloc(bytes);
  if (values == NULL) stop("out of memory", "");
  check(gf_memory_download(block->device, values, result.data, bytes, NULL));
  FILE* output = fopen(block->output_path, "wb");
  if (output == NULL || fwrite(values, 1, bytes, output) != bytes || fclose(output) != 0)
    stop("cannot write ", block->output_path);
  free(values);
  gf_device_close(block->device);
  gf_gguf_close(block->file);
}

#endif
