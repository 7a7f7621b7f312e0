// Q4_K; the layout is in formats/q4_k.h.
#ifndef Q4_K_GLSL
#define Q4_K_GLSL

// From the first 16 bytes of a block, which Q5_K shares.
void q4_k_scales(uvec4 header, uint run, inout Run result) {
  const uvec3 bytes = header.yzw >> (run % 4 * 8);
  const uvec2 later = (uvec2(bytes.z, bytes.z >> 4) & 15) | ((bytes.xy >> 2) & 48);
  const vec2 products = unpack_pair(header.x) * vec2(run < 4 ? bytes.xy & 63 : later);
  result.scale = products.xx;
  result.minimum = products.yy;
}

void q4_k_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 16);
  fetched.b = fetch(block, 16 + run / 2 * 32, 32);
}

void q4_k_unpack(Fetched fetched, uint run, inout Run result) {
  q4_k_scales(low_bytes(fetched.a), run, result);
  result.codes[0] = field(low_bytes(fetched.b), run % 2 * 4, 4);
  result.codes[1] = field(high_bytes(fetched.b), run % 2 * 4, 4);
}

#endif
