// The definition of every operator, in float64. Arguments are checked views of host memory.
#pragma once

#include <cmath>

#include "backends/reference/matrix.h"
#include "ops/operation.h"

namespace gatefuse::reference {

struct Choice {
  Matrix ids;      // [T, k]
  Matrix weights;  // [T, k]
};

// Each gives what belongs in the operator's outputs, before rounding, and writes nothing.
Matrix evaluate(const Dequantize& call);
Matrix evaluate(const GatherRows& call);
Matrix evaluate(const Linear& call);
Choice evaluate(const Route& call);
Matrix evaluate(const ExpertMatmul& call);
Matrix evaluate(const TransposedMatmul& call);
Matrix evaluate(const ExpertGateUp& call);
Matrix evaluate(const Combine& call);
Matrix evaluate(const MoeExperts& call);
Matrix evaluate(const Attention& call);
Matrix evaluate(const CachedAttention& call);
Matrix evaluate(const LatentAttention& call);
Matrix evaluate(const SelectBlocks& call);
Matrix evaluate(const SparseAttention& call);

struct NormedRows {
  Matrix x;
  Matrix out;
};
NormedRows evaluate(const ResidualNorm& call);
NormedRows evaluate(const StreamNorm& call);
std::array<Matrix, 3> evaluate(const QkNormRope& call);  // q, k and v
Matrix evaluate(const GatedActivation& call);
Matrix evaluate(const Hadamard& call);
// Copies keep every bit, which float64 would not, so these write their outputs themselves.
void perform(const SplitQkv& call);
void perform(const KvAppend& call);
void perform(const Sample& call);
void perform(const AcceptDrafts& call);

struct Advanced {
  Matrix out;
  Matrix state;
  Matrix past;  // of a fused GatedDelta
};
Advanced evaluate(const CausalConv& call);
Advanced evaluate(const GatedDelta& call);

// The layer in its steps, so that a judge can try another choice at a near tie.
struct RoutedTokens {
  Matrix x;
  Matrix input;  // of the router and the experts: x, normalized in a block
  Matrix logits;
  Choice choice;
};
RoutedTokens route_tokens(const MoeLayer& call);
Matrix evaluate(const MoeLayer& call, const RoutedTokens& tokens);

// What the operators are made of.
inline double logistic(double value) { return 1 / (1 + std::exp(-value)); }
double dot(const double* first, const double* second, int64_t count);
// sum += weight * term. Sizes add as independent errors do.
void accumulate(std::span<Number> sum, double weight, std::span<const Number> term);
Matrix project(const Matrix& x, const Tensor& weight, const Tensor& bias = {}, const Tensor& scale = {});
Matrix project_transposed(const Matrix& x, const Tensor& weight, const Tensor& scale);
Matrix normalize(Matrix x, const Matrix& weight, double eps);  // rms(x) weight
Matrix add_residual(const Matrix& residual, double scale, Matrix term);
Matrix activate(const Activation& activation, const Matrix& gate, const Matrix& up);
Choice route(const Matrix& logits, const Routing& routing);
Matrix mix_experts(const Matrix& x, const Experts& experts, const Choice& choice);

}  // namespace gatefuse::reference
