// A list of operations, with the memory of the values that pass between them.
#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "ops/operation.h"

namespace gatefuse::program {

// The host reads each token's keys from the device, and gives it back some rows of a table, side by side.
struct Lookup {
  Tensor table;  // packed [N, K], on the host
  float scale = 1;
  Tensor keys;  // dense f32 [T, any]
  Tensor out;   // dense f32 [T, a multiple of K]
  std::function<void(std::span<const float> keys, std::span<int64_t> rows)> find_rows;  // of one token
};

// Operations of the device, and then perhaps a feed-forward layer or a lookup whose weights lie on the host.
struct Segment {
  std::vector<Operation> operations;
  std::optional<MoeLayer> on_host;
  std::optional<Lookup> lookup;
};

class Program {
 public:
  // The values are cut from the end of the scratch memory downwards, and each operation's workspace from its
  // start. The largest workspace and the most values are seldom needed at the same time.
  explicit Program(void* scratch_end) : end_(reinterpret_cast<uintptr_t>(scratch_end)) {}
  Program() = default;  // only serves to plan

  // The values that are made while it lives give their memory to later ones.
  class Scope {
   public:
    explicit Scope(Program& program) : program_(program), used_(program.used_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { program_.used_ = used_; }

   private:
    Program& program_;
    size_t used_;
  };

  Tensor value(int64_t rows, int64_t columns, Type type = Type::f32);  // dense
  void add(const Operation& operation);
  void add_on_host(const MoeLayer& layer);
  void add_on_host(Lookup lookup);

  // What was added since the last call. The values stay.
  std::vector<Segment> take_segments();
  std::vector<Operation> operations() const;  // of all segments, the host's included
  size_t value_bytes() const { return peak_; }
  // What those operations and the values need together.
  size_t scratch_bytes(const std::function<size_t(const Operation&)>& workspace_of) const;

 private:
  uintptr_t end_ = uintptr_t{1} << 46;
  size_t used_ = 0;
  size_t peak_ = 0;
  std::vector<Segment> segments_{1};
  std::vector<size_t> used_at_;  // each operation
};

}  // namespace gatefuse::program
