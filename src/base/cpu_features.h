// The instructions that this CPU has and its system supports. Each is false on another architecture.
#pragma once

namespace gatefuse {

bool cpu_has_avx2();  // with FMA and F16C
bool cpu_has_avx_vnni();
bool cpu_has_avx512_vnni();  // with F, BW, DQ and VL
bool cpu_grants_amx();       // AMX-BF16
// Asks to let this process use the tile registers, which makes its signal frames larger. Only Linux does.
bool system_grants_tiles();
bool cpu_has_neon_dot_products();

}  // namespace gatefuse
