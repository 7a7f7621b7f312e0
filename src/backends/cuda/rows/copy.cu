// split_qkv and kv_append: each part of a token is some rows that go to a place of their own. A warp takes a
// piece of one row.

#include "backends/cuda/rows/cache_write.cuh"
#include "backends/cuda/rows/forms.cuh"

namespace gatefuse::cuda {

namespace {

struct CopyPart {
  View from;  // [T, rows, columns]
  View to;    // the same, with the rows of a page in place of tokens if it is a cache
  int64_t page_stride = 0;
  int64_t rows = 0;
  uint32_t row_pieces = 0;
};

struct CopyArguments {
  CopyPart parts[3];
  WarpPieces pieces;
  View positions;  // these two only for a cache
  CachePlaces places;
};

template <Form form, int quads>
__global__ __launch_bounds__(WarpPieces::threads) void copy_kernel(
    const __grid_constant__ CopyArguments arguments, uint64_t* clock) {
  constexpr bool aligned = form != Form::unaligned;
  const WarpPieces::Piece piece = arguments.pieces.own();
  const CopyPart& part = arguments.parts[piece.part];
  const uint32_t row = piece.index / part.row_pieces;
  const int first = 4 * (piece.index % part.row_pieces * quads * 32 + threadIdx.x % 32);
  const auto from = quad_row<aligned>(part.from, piece.token, row);
  await_previous_kernel(clock);
  if (!piece.exists) return;

  Quad held[quads];
#pragma unroll
  for (int i = 0; i < quads; ++i) held[i] = from.template fetch<Use::once>(first + 128 * i);
  CachePlaces::Place place{true, 0, static_cast<int>(piece.token)};
  if (arguments.positions.data != nullptr) {
    const int64_t position = load_id(arguments.positions.data, arguments.positions.type, piece.token);
    place = arguments.places.find(piece.token, position);
    if (!place.exists) return;
  }
  auto to = quad_row<aligned>(part.to, static_cast<uint32_t>(place.row), row);
  to.data += place.page * part.page_stride;
#pragma unroll
  for (int i = 0; i < quads; ++i) {
    if (to.type == Type::q8_0) {
      write_q8_0(first + 128 * i < to.columns ? to.data : nullptr, first + 128 * i, from.widen(held[i]));
    } else if (from.type == to.type) {
      to.put(first + 128 * i, held[i]);
    } else {
      to.write(first + 128 * i, from.widen(held[i]));
    }
  }
}

// From [T, heads, size] to [pages, T or a page's tokens, heads, size], in as few and as wide loads as the
// views allow.
CopyPart part_of(Tensor from, Tensor to) {
  const int64_t joined_columns = from.shape[1] * from.columns();
  if (from.strides[1] == from.row_bytes() && to.strides[2] == to.row_bytes() && joined_columns < 1 << 30) {
    from.shape[1] = to.shape[2] = 1;
    from.shape[2] = to.shape[3] = joined_columns;
  }
  const auto describe = [&] {
    CopyPart part{view_of(from), view_of(to.select(0, 0)), to.shape[0] > 1 ? to.strides[0] : 0,
                  from.shape[1]};
    part.to.vectors = part.to.vectors && part.page_stride % (to.type == Type::f32 ? 16 : 8) == 0;
    if (to.type == Type::q8_0) part.to.vectors = true;  // it is written two bytes at a time
    return part;
  };
  const CopyPart plain = describe();
  if (from.type != to.type || from.type == Type::f32 || from.columns() % 2 != 0) return plain;
  from.type = to.type = Type::f32;
  from.shape[2] = to.shape[3] = from.columns() / 2;
  const CopyPart paired = describe();
  return all_aligned({paired.from, paired.to}) ? paired : plain;
}

const char* copy(Launcher& launcher, CopyArguments arguments, int64_t tokens, int64_t values) {
  bool aligned = true;
  for (const CopyPart& part : arguments.parts) aligned = aligned && all_aligned({part.from, part.to});
  return with_form(launcher.gpu(), values, aligned, [&](auto tag) {
    constexpr Form form = tag;
    constexpr int quads = form == Form::many ? 4 : 1;
    const auto cut = [](CopyPart& part) {
      part.row_pieces = divide_up(part.from.columns, 4 * 32 * quads);
      return part.rows * part.row_pieces;
    };
    arguments.pieces =
        WarpPieces::of(tokens, cut(arguments.parts[0]), cut(arguments.parts[1]), cut(arguments.parts[2]));
    launcher.launch(copy_kernel<form, quads>, arguments.pieces.grid(form), arguments);
  });
}

}  // namespace

const char* queue(Launcher& launcher, const SplitQkv& operation) {
  CopyArguments arguments{};
  CopyPart* part = arguments.parts;
  for (const auto& [from, to] : operation.copies())
    *part++ = part_of(from.repeat(1, 1), to.repeat(1, 1).repeat(0, 1));
  return copy(launcher, arguments, operation.qkv.shape[0], operation.qkv.rows() * operation.qkv.columns());
}

const char* queue(Launcher& launcher, const KvAppend& operation) {
  const CopyArguments arguments{
      .parts = {part_of(operation.k, operation.k_cache), part_of(operation.v, operation.v_cache)},
      .positions = view_of(operation.positions),
      .places = CachePlaces::of(operation.k_cache, operation.page_table, operation.slots)};
  return copy(launcher, arguments, operation.k.shape[0],
              operation.k.rows() * (operation.k.columns() + operation.v.columns()));
}

}  // namespace gatefuse::cuda
