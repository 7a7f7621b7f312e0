// Cooperative matrices of f16 with f32 sums, in the shape that the device offers. Subgroups are full.

layout(constant_id = 3) const uint matrix_m = 16;
layout(constant_id = 4) const uint matrix_n = 16;
layout(constant_id = 5) const uint matrix_k = 16;

#define LeftMatrix coopmat<float16_t, gl_ScopeSubgroup, matrix_m, matrix_k, gl_MatrixUseA>
#define RightMatrix coopmat<float16_t, gl_ScopeSubgroup, matrix_k, matrix_n, gl_MatrixUseB>
#define SumMatrix coopmat<float, gl_ScopeSubgroup, matrix_m, matrix_n, gl_MatrixUseAccumulator>
#define HalfSumMatrix coopmat<float16_t, gl_ScopeSubgroup, matrix_m, matrix_n, gl_MatrixUseAccumulator>
#define by_rows gl_CooperativeMatrixLayoutRowMajor
#define by_columns gl_CooperativeMatrixLayoutColumnMajor
