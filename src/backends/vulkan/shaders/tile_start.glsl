// What a tile kernel includes before its main loop.
#define ARGUMENTS MatmulArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"
#include "decoder.glsl"
#include "epilogue.glsl"

layout(constant_id = 2) const uint tile_tokens = 32;
