// IQ3_S; the layout is in formats/iq3_s.h.

void iq3_s_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2 + run * 8, 8);
  fetched.c = fetch(block, 66 + run, 1);
  fetched.d = fetch(block, 74 + run * 4, 4);
  fetched.e = fetch(block, 106 + run / 2, 1);
}

void iq3_s_unpack(Fetched fetched, uint run, inout Run result) {
  [[unroll]] for (uint i = 0; i < 2; ++i) {
    const uvec4 tops = (uvec4(short_field(fetched.c) >> 4 * i) << uvec4(8, 7, 6, 5)) & 0x100;
    const uvec4 magnitudes = codebook_entries(bytes_of(low_bytes(fetched.b)[i]) | tops);
    result.codes[i] = with_signs(magnitudes, low_bytes(fetched.d).x >> 16 * i);
  }
  result.scale = vec2(half_field(fetched.a) * float(((short_field(fetched.e) >> run % 2 * 4) & 15) * 2 + 1));
}
