// NVFP4; the layout is in formats/nvfp4.h.
#include "mxfp4.glsl"

void nvfp4_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, run * 2, 2);
  fetched.b = fetch(block, 4 + run * 16, 16);
}

void nvfp4_unpack(Fetched fetched, uint run, inout Run result) {
  uvec4 low, high;
  mxfp4_codes(low_bytes(fetched.b), low, high);
  result.codes[0] = uvec4(low.xy, high.xy);
  result.codes[1] = uvec4(low.zw, high.zw);
  const uvec2 scales = bytes_of(short_field(fetched.a)).xy;
  const vec2 normal = uintBitsToFloat(((scales & 127) << 20) + (119u << 23));
  const vec2 scale = mix(normal, 2 * normal - 1.0 / 128, equal(scales & 0x78, uvec2(0)));
  result.scale = mix(scale, vec2(0), equal(scales, uvec2(127)));
}
