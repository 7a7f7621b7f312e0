// Decodes weights to f16.

layout(constant_id = 15) const uint half_decode = 0;  // in f16 arithmetic, which rounds twice

// Unlike clamp(), it keeps the NaN or the infinity of a damaged file. No sound scale comes near 1e30.
float saturated(float scale) { return abs(scale) < 1e30 ? clamp(scale, -65504, 65504) : scale; }

// In the order 0, 2, 1, 3, which is how bytes come out of a word two at a time.
uvec2 halves_of(vec4 values) { return uvec2(packFloat2x16(f16vec2(values.xz)), packFloat2x16(f16vec2(values.yw))); }

// Of a format that stays within f16's range.
uvec2 plain_halves(Run run, uint quad) {
  if (quantized && half_decode != 0) {
    const uint codes = run.codes[quad / 4][quad % 4];
    // 1024 + code, over 2^fraction_bits.
    // The y of the grid is 0. An instruction has room for one literal, so with this one hidden, one does both steps.
    const uvec2 raised = (uvec2(codes, codes >> 8) & 0x00FF00FFu) | (0x64006400u - fraction_bits * 0x04000400u + gl_WorkGroupID.y);
    const float16_t raised_zero = float16_t(float(1024 + code_zero) / (1 << fraction_bits));
    const f16vec2 scale = f16vec2(saturated(run.scale[quad / 4] * (1 << fraction_bits)));
    const f16vec2 offset = f16vec2(-run.minimum[quad / 4]);
    precise f16vec2 even = unpackFloat2x16(raised.x) - raised_zero;
    precise f16vec2 odd = unpackFloat2x16(raised.y) - raised_zero;
    return uvec2(packFloat2x16(fma(even, scale, offset)), packFloat2x16(fma(odd, scale, offset)));
  }
  return halves_of(decoded_quad(run, quad));
}
