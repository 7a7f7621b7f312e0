/* Runs an MoE layer on the caller's own weights and buffers, on the CPU, and checks it against plain loops.
 */
#include <gatefuse/gatefuse.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 3, EXPERTS = 4, HIDDEN = 64, FFN = 32 };

static float x[TOKENS][HIDDEN], out[TOKENS][HIDDEN], router[EXPERTS][HIDDEN];
static float gate[EXPERTS][FFN][HIDDEN], up[EXPERTS][FFN][HIDDEN], down[EXPERTS][HIDDEN][FFN];

static void check(gf_status status) {
  if (status == GF_OK) return;
  fprintf(stderr, "%s\n", gf_last_error());
  exit(1);
}

static void fill(void* values, size_t bytes) {
  for (size_t index = 0; index < bytes / sizeof(float); ++index) {
    ((float*)values)[index] = (float)(rand() % 2001 - 1000) / 2000;
  }
}

static double dot(const float* row, const float* values, int count) {
  double sum = 0;
  for (int index = 0; index < count; ++index) sum += (double)row[index] * values[index];
  return sum;
}

/* With one expert a token, its normalized weight is 1. */
static double relative_error(int token) {
  int best = 0;
  for (int expert = 1; expert < EXPERTS; ++expert) {
    if (dot(router[expert], x[token], HIDDEN) > dot(router[best], x[token], HIDDEN)) best = expert;
  }
  float gated[FFN];
  for (int row = 0; row < FFN; ++row) {
    const double g = dot(gate[best][row], x[token], HIDDEN);
    gated[row] = (float)(g / (1 + exp(-g)) * dot(up[best][row], x[token], HIDDEN));
  }
  double error = 0, norm = 0;
  for (int row = 0; row < HIDDEN; ++row) {
    const double expected = dot(down[best][row], gated, FFN);
    error += pow(out[token][row] - expected, 2);
    norm += pow(expected, 2);
  }
  return sqrt(error / norm);
}

int main(void) {
  fill(x, sizeof x);
  fill(router, sizeof router);
  fill(gate, sizeof gate);
  fill(up, sizeof up);
  fill(down, sizeof down);

  /* Quantized weights differ only in their type, such as GF_Q4_K. */
  gf_moe_layer call = GF_MOE_LAYER_INIT;
  call.x = (gf_tensor){x, GF_F32, 2, {TOKENS, HIDDEN}, {0}};
  call.out = (gf_tensor){out, GF_F32, 2, {TOKENS, HIDDEN}, {0}};
  call.router = (gf_tensor){router, GF_F32, 2, {EXPERTS, HIDDEN}, {0}};
  call.gate = (gf_tensor){gate, GF_F32, 3, {EXPERTS, FFN, HIDDEN}, {0}};
  call.up = (gf_tensor){up, GF_F32, 3, {EXPERTS, FFN, HIDDEN}, {0}};
  call.down = (gf_tensor){down, GF_F32, 3, {EXPERTS, HIDDEN, FFN}, {0}};
  call.top_k = 1;
  call.precision = GF_PRECISION_EXACT;

  gf_device* device;
  check(gf_device_open("cpu", NULL, &device));
  gf_plan plan = GF_INIT(gf_plan);
  check(gf_query(device, &call.op, &plan));
  gf_execution execution = GF_INIT(gf_execution);
  execution.workspace = malloc(plan.workspace_bytes);
  execution.workspace_bytes = plan.workspace_bytes;
  check(gf_run(device, &call.op, &execution));
  free(execution.workspace);
  gf_device_close(device);

  int right = 0;
  for (int token = 0; token < TOKENS; ++token) right += relative_error(token) < 3e-3;
  printf("gatefuse %s: %d of %d tokens are right\n", gf_version(), right, TOKENS);
  return right != TOKENS;
}
