#include "engine/division.h"

#include "engine/step.h"
#include "models/draft_model.h"

namespace gatefuse::engine {
namespace {

// What some blocks ask for.
struct Needs {
  weights::Selection weights;
  std::set<size_t> parts;
};

// Finds that by emitting them, so that an architecture need not say.
class Tracer {
 public:
  Tracer(const models::Model& model, const Setup& setup)
      : model_(model), catalog_(model.weights), state_(model.state, setup, [](size_t) { return nullptr; }) {}

  Needs of_blocks(size_t first, size_t end) {
    return trace([&](blocks::Pass& pass) { model_.emit_blocks(pass, model_.take_values(pass), first, end); });
  }

  // And of the embedding, the head and the drafter.
  Needs of_rest(size_t first) {
    return trace([&](blocks::Pass& pass) {
      const Tensor x = model_.take_values(pass);
      model_.emit_start(pass, x);
      model_.emit_head(pass, model_.emit_rest(pass, x, first), pass.program.value(1, model_.vocabulary()));
      if (!model_.drafter) return;
      const models::Model& drafter = model_.drafter->model;
      drafter.emit_blocks(pass, drafter.take_values(pass), 0, drafter.blocks.size());
    });
  }

 private:
  Needs trace(const std::function<void(blocks::Pass&)>& emit) {
    Needs needs;
    catalog_.asked = &needs.weights;
    state_.asked = &needs.parts;
    program::Program program;
    Packer packer(nullptr);
    blocks::Pass pass{program, catalog_, state_, Step::of_shape({1, 1, 1}).pack(packer), {}, Type::f32};
    emit(pass);
    catalog_.asked = nullptr;
    state_.asked = nullptr;
    return needs;
  }

  const models::Model& model_;
  weights::Catalog catalog_;
  state::Memory state_;
};

// A place between two layers that no state is read across.
struct Cut {
  int layer = 0;
  size_t block = 0;
  size_t feed_forward = 0;
  size_t bytes_before = 0;
};

class Divider {
 public:
  Divider(const models::Model& model, const Setup& setup, size_t host_layers)
      : model_(model), setup_(setup), host_layers_(host_layers), tracer_(model, setup) {
    find_cuts();
  }

  std::vector<std::shared_ptr<const Portion>> divide(std::span<const size_t> rooms) {
    std::vector<std::shared_ptr<const Portion>> portions;
    size_t first = 0;
    for (const size_t end : balanced_ends(rooms)) {
      portions.push_back(end == first ? nullptr : between(cuts_[first], cuts_[end]));
      first = end;
    }
    portions.push_back(from(cuts_[first]));
    return portions;
  }

 private:
  size_t bytes_of(const Needs& needs) const {
    const weights::Catalog& catalog = model_.weights;
    size_t bytes = 0;
    for (const size_t index : needs.weights.tensors) bytes += weights::bytes_of(catalog.tensors[index]);
    for (const size_t index : needs.weights.projections)
      bytes += weights::bytes_of(catalog.projections[index]);
    for (const size_t index : needs.weights.feed_forwards)
      bytes += index < host_layers_ ? 0 : catalog.feed_forwards[index].bytes();
    for (const size_t index : needs.parts)
      bytes += state::shape_of(model_.state, model_.state.parts[index], setup_).bytes();
    return bytes;
  }

  void find_cuts() {
    const std::vector<size_t> starts = model_.layer_starts();
    std::vector<int> first_users(model_.state.parts.size(), INT32_MAX);
    Cut next;
    for (; next.layer < std::ssize(starts); ++next.layer) {
      next.block = starts[next.layer];
      cuts_.push_back(next);
      const bool is_last = next.layer + 1 == std::ssize(starts);
      const Needs own =
          tracer_.of_blocks(next.block, is_last ? model_.blocks.size() : starts[next.layer + 1]);
      const Needs needs = is_last ? tracer_.of_rest(next.block) : own;
      for (const size_t part : needs.parts) {
        first_users[part] = std::min(first_users[part], next.layer);
        while (cuts_.back().layer > first_users[part]) cuts_.pop_back();
      }
      next.feed_forward += own.weights.feed_forwards.size();
      next.bytes_before += bytes_of(own);
      other_bytes_ = bytes_of(needs) - bytes_of(own);
    }
    layer_bytes_ = next.bytes_before;
  }

  // The cuts at which all GPUs but the last end, if none takes more than `load` times its room.
  std::vector<size_t> ends_at(std::span<const size_t> rooms, double load) const {
    std::vector<size_t> ends;
    size_t end = 0;
    for (const size_t room : rooms.first(rooms.size() - 1)) {
      const double limit = static_cast<double>(cuts_[end].bytes_before) + load * static_cast<double>(room);
      while (end + 1 < cuts_.size() && static_cast<double>(cuts_[end + 1].bytes_before) <= limit) ++end;
      ends.push_back(end);
    }
    return ends;
  }

  std::vector<size_t> balanced_ends(std::span<const size_t> rooms) const {
    const auto last_room = static_cast<double>(std::max(rooms.back(), other_bytes_ + 1) - other_bytes_);
    double too_low = 0;
    double enough = static_cast<double>(layer_bytes_) / last_room;
    for (int round = 0; round < 100; ++round) {
      const double load = (too_low + enough) / 2;
      const size_t end = ends_at(rooms, load).back();
      const auto left = static_cast<double>(layer_bytes_ - cuts_[end].bytes_before);
      (end + 1 == cuts_.size() || left <= load * last_room ? enough : too_low) = load;
    }
    return ends_at(rooms, enough);
  }

  // It has each weight for which `holds(kind, index)`, and the feed-forward blocks from the cut on.
  Portion portion_from(const Cut& first, const auto& holds) const {
    Portion portion{first.layer, model_.layers, first.block, model_.blocks.size(), model_.weights};
    weights::Catalog& catalog = portion.weights;
    for (size_t index = 0; index < catalog.tensors.size(); ++index) {
      if (!holds(&weights::Selection::tensors, index)) catalog.tensors[index] = {};
    }
    for (size_t index = 0; index < catalog.projections.size(); ++index) {
      if (!holds(&weights::Selection::projections, index)) catalog.projections[index] = {};
    }
    catalog.feed_forwards.erase(catalog.feed_forwards.begin(),
                                catalog.feed_forwards.begin() + static_cast<ptrdiff_t>(first.feed_forward));
    catalog.first_feed_forward = first.feed_forward;
    return portion;
  }

  std::shared_ptr<const Portion> between(const Cut& first, const Cut& end) {
    const Needs needs = tracer_.of_blocks(first.block, end.block);
    Portion portion =
        portion_from(first, [&](auto kind, size_t index) { return (needs.weights.*kind).contains(index); });
    portion.end_layer = end.layer;
    portion.end_block = end.block;
    portion.weights.feed_forwards.resize(end.feed_forward - first.feed_forward);
    portion.weights.draft_feed_forwards = 0;
    for (size_t part = 0; part < model_.state.parts.size(); ++part) {
      if (!needs.parts.contains(part)) portion.parts_elsewhere.insert(part);
    }
    return std::make_shared<const Portion>(std::move(portion));
  }

  // The last GPU has all that the others do not, and what it shares with them.
  std::shared_ptr<const Portion> from(const Cut& first) {
    const Needs others = tracer_.of_blocks(0, first.block);
    const Needs own = tracer_.of_rest(first.block);
    Portion portion = portion_from(first, [&](auto kind, size_t index) {
      return (own.weights.*kind).contains(index) || !(others.weights.*kind).contains(index);
    });
    portion.parts_elsewhere = others.parts;
    return std::make_shared<const Portion>(std::move(portion));
  }

  const models::Model& model_;
  const Setup& setup_;
  size_t host_layers_;
  Tracer tracer_;
  std::vector<Cut> cuts_;  // the first is before all layers, and the last before one at least
  size_t layer_bytes_ = 0;
  size_t other_bytes_ = 0;
};

}  // namespace

std::vector<std::shared_ptr<const Portion>> divide(const models::Model& model, const Setup& setup,
                                                   std::span<const size_t> rooms, size_t host_layers) {
  return Divider(model, setup, host_layers).divide(rooms);
}

}  // namespace gatefuse::engine
