// A warp takes a piece of one token's gate and up values, with a few quads of each in a lane.

#include "backends/cuda/rows/forms.cuh"

namespace gatefuse::cuda {

namespace {

struct GatedArguments {
  View gate, up, gate_bias, up_bias, out;
  WarpPieces pieces;
  Activation activation;
  float out_scale;
};

template <Form form, int quads>
__global__ __launch_bounds__(WarpPieces::threads) void gated_activation_kernel(
    const __grid_constant__ GatedArguments arguments, uint64_t* clock) {
  constexpr bool aligned = form != Form::unaligned;
  const WarpPieces::Piece piece = arguments.pieces.own();
  const auto column = [&](int i) {
    return static_cast<int>(4 * ((piece.index * quads + i) * 32 + threadIdx.x % 32));
  };
  const auto gate = quad_row<aligned>(arguments.gate, piece.token);
  const auto up = quad_row<aligned>(arguments.up, piece.token);
  const auto out = quad_row<aligned>(arguments.out, piece.token);
  await_previous_kernel(clock);
  if (!piece.exists) return;

  Quad held[quads][2];
#pragma unroll
  for (int i = 0; i < quads; ++i) {
    held[i][0] = gate.template fetch<Use::once>(column(i));
    held[i][1] = up.template fetch<Use::once>(column(i));
  }
#pragma unroll
  for (int i = 0; i < quads; ++i) {
    const auto biased = [&](float4 value, const View& view) {
      const auto bias = quad_row<aligned>(view);
      return view.data != nullptr ? plus(value, bias.widen(bias.template fetch<Use::often>(column(i))))
                                  : value;
    };
    const float4 g = biased(gate.widen(held[i][0]), arguments.gate_bias);
    const float4 u = biased(up.widen(held[i][1]), arguments.up_bias);
    float4 value;
    with_activation(arguments.activation, [&](auto activate) {
      value = {activate(g.x, u.x), activate(g.y, u.y), activate(g.z, u.z), activate(g.w, u.w)};
    });
    out.write(column(i), value * arguments.out_scale);
  }
}

}  // namespace

const char* queue(Launcher& launcher, const GatedActivation& operation) {
  if (operation.out.rank == 3) {
    const char* kernel = "";
    for (int64_t head = 0; head < operation.out.shape[1]; ++head) {
      GatedActivation one = operation;
      for (Tensor* view : {&one.gate, &one.up, &one.out}) *view = view->select(1, head);
      kernel = queue(launcher, one);
    }
    return kernel;
  }
  const int64_t tokens = operation.out.shape[0];
  const int64_t columns = operation.out.columns();
  GatedArguments arguments{.gate = view_of(operation.gate),
                           .up = view_of(operation.up),
                           .gate_bias = view_of(operation.gate_bias),
                           .up_bias = view_of(operation.up_bias),
                           .out = view_of(operation.out),
                           .activation = operation.activation,
                           .out_scale = operation.out_scale};
  const bool aligned =
      all_aligned({arguments.gate, arguments.up, arguments.gate_bias, arguments.up_bias, arguments.out});
  return with_form(launcher.gpu(), tokens * columns, aligned, [&](auto tag) {
    constexpr Form form = tag;
    constexpr int quads = form == Form::many ? 4 : 1;
    arguments.pieces = WarpPieces::of(tokens, divide_up(columns, 4 * 32 * quads));
    launcher.launch(gated_activation_kernel<form, quads>, arguments.pieces.grid(form), arguments);
  });
}

}  // namespace gatefuse::cuda
