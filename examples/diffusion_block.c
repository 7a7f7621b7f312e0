/* One block of a diffusion transformer in the style of MiniMax-H3, on packed weights. With --situ its MLP is
 * MOSS-Image's. random_block.py writes a file for it. The residual is F32, and all else F16. */
#include "block.h"

/* The six vectors in a row of the modulation table. */
enum { ATTENTION_SHIFT, ATTENTION_SCALE, ATTENTION_GATE, MLP_SHIFT, MLP_SCALE, MLP_GATE, VECTORS };

static gf_tensor attend(Block* block, gf_tensor normed) {
  gf_qk_norm_rope prepare = GF_QK_NORM_ROPE_INIT;
  prepare.q_weight = load(block, "q_norm");
  prepare.k_weight = load(block, "k_norm");
  prepare.cos = load(block, "cos");
  prepare.sin = load(block, "sin");

  /* q, k and v stay in the panel [Q | K | V] that the projection wrote. */
  const gf_tensor qkv = linear(block, normed, "qkv");
  const int64_t tokens = normed.shape[0];
  const int64_t size = prepare.q_weight.shape[0];
  const int64_t heads = qkv.shape[1] / 3 / size;
  const gf_tensor panel = reshape(qkv, 4, (int64_t[]){1, tokens, 3 * heads, size});
  prepare.q = part(panel, 2, 0, 3);
  prepare.k = part(panel, 2, 1, 3);
  run(block, &prepare.op);

  const gf_tensor mixed = halves(block, tokens, heads * size);
  gf_attention attention = GF_ATTENTION_INIT;
  attention.q = prepare.q;
  attention.k = prepare.k;
  attention.v = part(panel, 2, 2, 3);
  attention.out = reshape(mixed, 4, attention.q.shape);
  run(block, &attention.op);
  return linear(block, mixed, "attention_out");
}

static gf_tensor mlp(Block* block, gf_tensor normed) {
  const gf_tensor panel = linear(block, normed, "mlp_in");
  gf_gated_activation call = GF_GATED_ACTIVATION_INIT;
  call.activation = block->situ ? GF_ACTIVATION_SITU : GF_ACTIVATION_SWIGLU;
  /* MiniMax-H3's panel is [gate | up], and MOSS-Image's is [up | gate]. */
  call.gate = part(panel, 1, block->situ ? 1 : 0, 2);
  call.up = part(panel, 1, block->situ ? 0 : 1, 2);
  call.out = call.gate;
  run(block, &call.op);
  return linear(block, call.out, "mlp_out");
}

int main(int argc, char** argv) {
  Block block =
      open_block(argc, argv, "diffusion_block BLOCK.gguf OUTPUT [--device NAME] [--exact] [--situ]");
  const gf_tensor table = load(&block, "modulation"); /* [R, 6 * hidden] */

  gf_residual_norm step = GF_RESIDUAL_NORM_INIT;
  step.x = load(&block, "x");
  step.rows = load(&block, "rows"); /* each token's row of the table */
  step.weight = load(&block, "attention_norm");
  step.shift = part(table, 1, ATTENTION_SHIFT, VECTORS);
  step.scale = part(table, 1, ATTENTION_SCALE, VECTORS);
  step.out = halves(&block, step.x.shape[0], step.x.shape[1]);
  run(&block, &step.op);

  /* One pass adds the gated attention to x, and makes the MLP's input. */
  step.y = attend(&block, step.out);
  step.gate = part(table, 1, ATTENTION_GATE, VECTORS);
  step.weight = load(&block, "mlp_norm");
  step.shift = part(table, 1, MLP_SHIFT, VECTORS);
  step.scale = part(table, 1, MLP_SCALE, VECTORS);
  run(&block, &step.op);

  /* In a stack, this call would also make the next block's input. */
  gf_residual_norm last = GF_RESIDUAL_NORM_INIT;
  last.x = step.x;
  last.rows = step.rows;
  last.y = mlp(&block, step.out);
  last.gate = part(table, 1, MLP_GATE, VECTORS);
  run(&block, &last.op);

  close_block(&block, last.x);
  return 0;
}
