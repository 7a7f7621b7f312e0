/* Runs the first MoE layer of a GGUF file on one token, on any device: gguf_layer FILE [DEVICE] */
#include <gatefuse/gatefuse.h>
#include <stdio.h>
#include <stdlib.h>

static void check(gf_status status) {
  if (status == GF_OK) return;
  fprintf(stderr, "gguf_layer: %s\n", gf_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc < 2) {
    fputs("usage: gguf_layer FILE [DEVICE]\n", stderr);
    return 2;
  }
  gf_device* device;
  gf_gguf* file;
  gf_weights* weights;
  gf_moe_layer call = GF_MOE_LAYER_INIT;
  check(gf_device_open(argc > 2 ? argv[2] : "auto", NULL, &device));
  check(gf_gguf_open(argv[1], &file));
  check(gf_gguf_load_moe(file, GF_FIRST_MOE_LAYER, 0, device, &call, &weights));
  gf_gguf_close(file);

  const int64_t hidden = call.router.shape[1];
  const size_t bytes = (size_t)gf_row_bytes(GF_F32, hidden);
  float* values = malloc(bytes);
  if (values == NULL) return 1;
  for (int64_t index = 0; index < hidden; ++index) values[index] = (float)(index % 7 - 3) / 2;
  call.x = (gf_tensor){NULL, GF_F32, 2, {1, hidden}, {0}};
  check(gf_memory_allocate(device, bytes, &call.x.data));
  call.out = call.x;

  gf_plan plan = GF_INIT(gf_plan);
  check(gf_query(device, &call.op, &plan));
  gf_execution execution = GF_INIT(gf_execution);
  execution.workspace_bytes = plan.workspace_bytes;
  check(gf_memory_allocate(device, plan.workspace_bytes, &execution.workspace));

  check(gf_memory_upload(device, call.x.data, values, bytes, NULL));
  check(gf_run(device, &call.op, &execution));
  check(gf_memory_download(device, values, call.out.data, bytes, NULL));
  printf("%s experts, kernel %s: out[0] = %g\n", gf_type_name(call.gate.type), plan.kernel, values[0]);

  free(values);
  gf_weights_close(weights);
  gf_device_close(device); /* with its memory */
  return 0;
}
