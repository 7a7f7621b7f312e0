// The gated activations on vectors, to a few units of f32's last place.
#pragma once

#include "backends/cpu/kernels/stored.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// Several vectors go through each step together: a core cannot look far enough ahead to overlap whole chains.
template <int count, class Step>
GATEFUSE_INLINE void for_each_vector(Floats (&vectors)[count], const Step& step) {
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) {
    vectors[i] = step(i);
    pin(vectors[i]);
  }
}

// Keeps NaN.
GATEFUSE_INLINE Floats clamp(Floats x, float limit) {
  Floats high = broadcast(limit);
  Floats low = broadcast(-limit);
  // Against constants, GCC compares and blends in place of one instruction.
  pin(high);
  pin(low);
  return greater(lesser(x, high), low);
}

inline constexpr float largest_exponent = 87;

// results[i] = 1 + e^-x[i], of which the logistic function is the inverse. The power is 2^n 2^f, with n an
// integer.
template <int count>
GATEFUSE_INLINE void logistic_divisors(const Floats (&x)[count], Floats (&results)[count]) {
  const Floats factor = broadcast(-1.44269504F);
  Floats shifted[count];
  Floats f[count];
  for_each_vector(f, [&](int i) GATEFUSE_LAMBDA { return clamp(x[i], largest_exponent); });
  // The low bits then hold the exponent of 2^n.
  for_each_vector(
      shifted, [&](int i) GATEFUSE_LAMBDA { return multiply_add(f[i], factor, broadcast(rounder + 127)); });
  for_each_vector(
      f, [&](int i) GATEFUSE_LAMBDA { return multiply_add(f[i], factor, (rounder + 127) - shifted[i]); });
  for_each_vector(results, [&](int i) GATEFUSE_LAMBDA {
    // A minimax polynomial, in pairs of terms, which keeps the chain short.
    const auto pair = [&](float low, float high)
                          GATEFUSE_LAMBDA { return multiply_add(f[i], broadcast(high), broadcast(low)); };
    const Floats square = f[i] * f[i];
    const Floats tail =
        multiply_add(pair(0.00967151286F, 0.00132647271F), square, pair(0.240222421F, 0.0555073375F));
    const Floats power = multiply_add(tail, square, pair(1.0F, 0.693146978F));
    return multiply_add(power, reinterpret_cast<Floats>(reinterpret_cast<Words>(shifted[i]) << 23),
                        broadcast(1.0F));
  });
}

// In place, cap tanh(x / cap). Near zero the logistic form cancels, and the series takes over.
template <int count>
GATEFUSE_INLINE void soft_caps(Floats (&x)[count], float cap) {
  Floats doubled[count];
  Floats divisors[count];
  for_each_vector(doubled, [&](int i) GATEFUSE_LAMBDA { return x[i] / (cap / 2); });
  logistic_divisors(doubled, divisors);
  for_each_vector(x, [&](int i) GATEFUSE_LAMBDA {
    const Floats square = 0.25F * doubled[i] * doubled[i];
    const Floats series = 1.0F + square * (-1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315)));
    return square < 0.0625F ? x[i] * series : cap * (2.0F / divisors[i] - 1.0F);
  });
}

// gate = activation(gate, up). It spoils `up`. The kind comes apart so that it can be a constant.
template <int count>
GATEFUSE_INLINE void apply_gates(ActivationKind kind, const Activation& activation, Floats (&gate)[count],
                                 Floats (&up)[count]) {
  if (kind == ActivationKind::swiglu_clamped) {
    for_each_vector(gate,
                    [&](int i) GATEFUSE_LAMBDA { return lesser(gate[i], broadcast(activation.limit)); });
    for_each_vector(up, [&](int i) GATEFUSE_LAMBDA { return clamp(up[i], activation.limit) + 1.0F; });
  }
  Floats logits[count];
  Floats divisors[count];
  for_each_vector(logits, [&](int i) GATEFUSE_LAMBDA {
    // (1 + tanh(z)) / 2 is logistic(2 z).
    if (kind == ActivationKind::geglu) return 1.59576912F * gate[i] * (1.0F + 0.044715F * gate[i] * gate[i]);
    return kind == ActivationKind::swiglu_clamped ? activation.alpha * gate[i] : gate[i];
  });
  logistic_divisors(logits, divisors);
  if (kind == ActivationKind::situ) {
    soft_caps(gate, activation.gate_cap);
    soft_caps(up, activation.up_cap);
  }
  for_each_vector(gate, [&](int i) GATEFUSE_LAMBDA {
    return (logits[i] < -largest_exponent ? Floats{} : gate[i]) * up[i] / divisors[i];
  });
}

GATEFUSE_INLINE Floats gated(const Activation& activation, Floats gate, Floats up) {
  Floats gates[] = {gate};
  Floats ups[] = {up};
  apply_gates(activation.kind, activation, gates, ups);
  return gates[0];
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
