/* One block of a vision transformer in the style of MiniMax-H3's decoder, on packed weights and a batch of
 * tiles. random_block.py writes a file for it. Each bias is added by the operator that follows its matmul. */
#include "block.h"

static gf_tensor attend(Block* block, gf_tensor normed, int64_t tiles, int64_t tokens) {
  /* The projection writes a triple [q k v] for each head, and its bias has the same layout. */
  const gf_tensor bias = load(block, "qkv_bias"); /* [heads, 3 * size] */
  const gf_tensor panel =
      reshape(linear(block, normed, "qkv"), 4, (int64_t[]){tiles, tokens, bias.shape[0], bias.shape[1]});

  gf_qk_norm_rope prepare = GF_QK_NORM_ROPE_INIT;
  prepare.q = part(panel, 3, 0, 3);
  prepare.k = part(panel, 3, 1, 3);
  prepare.v = part(panel, 3, 2, 3);
  prepare.q_bias = part(bias, 1, 0, 3);
  prepare.k_bias = part(bias, 1, 1, 3);
  prepare.v_bias = part(bias, 1, 2, 3);
  prepare.cos = load(block, "cos"); /* shared by the tiles */
  prepare.sin = load(block, "sin");
  run(block, &prepare.op);

  const gf_tensor mixed = halves(block, tiles * tokens, bias.shape[0] * bias.shape[1] / 3);
  gf_attention attention = GF_ATTENTION_INIT;
  attention.q = prepare.q;
  attention.k = prepare.k;
  attention.v = prepare.v;
  attention.out = reshape(mixed, 4, attention.q.shape);
  run(block, &attention.op);
  return linear(block, mixed, "attention_out");
}

static gf_tensor mlp(Block* block, gf_tensor normed) {
  const gf_tensor panel = linear(block, normed, "mlp_in");
  const gf_tensor bias = load(block, "mlp_in_bias");
  gf_gated_activation call = GF_GATED_ACTIVATION_INIT;
  call.gate = part(panel, 1, 0, 2);
  call.up = part(panel, 1, 1, 2);
  call.gate_bias = part(bias, 0, 0, 2);
  call.up_bias = part(bias, 0, 1, 2);
  call.out = call.gate;
  run(block, &call.op);
  return linear(block, call.out, "mlp_out");
}

int main(int argc, char** argv) {
  Block block = open_block(argc, argv, "vit_block BLOCK.gguf OUTPUT [--device NAME] [--exact]");
  const gf_tensor x = load(&block, "x"); /* [tiles, tokens, hidden] */
  const int64_t tiles = x.shape[0], tokens = x.shape[1], hidden = x.shape[2];

  gf_residual_norm step = GF_RESIDUAL_NORM_INIT;
  step.x = reshape(x, 2, (int64_t[]){tiles * tokens, hidden});
  step.weight = load(&block, "attention_norm");
  step.out = halves(&block, tiles * tokens, hidden);
  run(&block, &step.op);

  /* One pass does x += layer_scale (y + bias), and makes the MLP's input. */
  step.y = attend(&block, step.out, tiles, tokens);
  step.bias = load(&block, "attention_out_bias");
  step.layer_scale = load(&block, "attention_scale");
  step.weight = load(&block, "mlp_norm");
  run(&block, &step.op);

  gf_residual_norm last = GF_RESIDUAL_NORM_INIT;
  last.x = step.x;
  last.y = mlp(&block, step.out);
  last.bias = load(&block, "mlp_out_bias");
  last.layer_scale = load(&block, "mlp_scale");
  run(&block, &last.op);

  close_block(&block, x);
  return 0;
}
