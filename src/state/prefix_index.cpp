#include "state/prefix_index.h"

#include <algorithm>
#include <utility>

namespace gatefuse::state {

PrefixIndex::PrefixIndex(std::vector<PoolKind> kinds, std::span<Pool> pools, int page_tokens)
    : kinds_(std::move(kinds)), pools_(pools), page_tokens_(page_tokens), holders_(kinds_.size()) {}

int PrefixIndex::first_seen_page(size_t pool, int position) const {
  const int64_t window = kinds_[pool].window;
  return window == 0 ? 0 : static_cast<int>(std::max<int64_t>(position + 1 - window, 0) / page_tokens_);
}

PrefixIndex::Match PrefixIndex::find(uint64_t group, std::span<const int32_t> tokens) {
  Match match;
  const auto root = roots_.find(group);
  std::vector<Node*> path;
  std::vector<int> last_gap(kinds_.size(), -1);  // in the path, of each pool
  const auto can_resume = [&](const Node& node, int shared, int length) {
    for (size_t pool = 0; pool < kinds_.size(); ++pool) {
      const bool is_whole = kinds_[pool].is_recurrent ? shared == std::ssize(node.tokens)
                                                      : last_gap[pool] < first_seen_page(pool, length);
      if (node.items[pool] == no_item || !is_whole) return false;
    }
    return true;
  };
  Node* best = nullptr;
  for (Node* node = root == roots_.end() ? nullptr : &root->second; node != nullptr;) {
    const int start = static_cast<int>(path.size()) * page_tokens_;
    Node* next = nullptr;
    for (Node& child : node->children) {
      const auto shared = static_cast<int>(std::ranges::mismatch(child.tokens, tokens.subspan(start)).in1 -
                                           child.tokens.begin());
      match.known = std::max(match.known, start + shared);
      if (shared == page_tokens_) next = &child;
      if (shared == 0 || start + shared <= match.length || !can_resume(child, shared, start + shared))
        continue;
      best = &child;
      match.length = start + shared;
    }
    for (size_t pool = 0; next != nullptr && pool < kinds_.size(); ++pool) {
      if (next->items[pool] == no_item) last_gap[pool] = static_cast<int>(path.size());
    }
    path.push_back(node = next);
  }
  if (best == nullptr) return match;
  path.resize((match.length - 1) / page_tokens_);
  path.push_back(best);
  match.path = std::move(path);
  return match;
}

PrefixIndex::Node* PrefixIndex::visit(Node* node) {
  ++node->visitors;
  return node;
}

PrefixIndex::Node* PrefixIndex::visit_root(uint64_t group) { return visit(&roots_[group]); }

PrefixIndex::Node* PrefixIndex::visit_child(Node* parent, std::span<const int32_t> tokens) {
  std::list<Node>& children = parent->children;
  auto child =
      std::ranges::find_if(children, [&](const Node& one) { return std::ranges::equal(one.tokens, tokens); });
  if (child == children.end()) {
    child = children.insert(children.begin(),
                            {parent, {tokens.begin(), tokens.end()}, std::vector(kinds_.size(), no_item)});
    child->place = child;
  }
  return visit(&*child);
}

void PrefixIndex::leave(Node* node) {
  --node->visitors;
  prune(node);
}

void PrefixIndex::attach(Node* node, size_t pool, int32_t item) {
  if (node->items[pool] == item) return;
  detach(node, pool);
  node->items[pool] = item;
  holders_[pool].emplace(item, node);
  pools_[pool].set_kept(item, true);
}

void PrefixIndex::detach(Node* node, size_t pool) {
  const int32_t item = std::exchange(node->items[pool], no_item);
  if (item == no_item) return;
  auto entry = holders_[pool].lower_bound(item);
  while (entry->second != node) ++entry;
  holders_[pool].erase(entry);
  if (!holders_[pool].contains(item)) pools_[pool].set_kept(item, false);
}

void PrefixIndex::forget(size_t pool, int32_t item) {
  while (holders_[pool].contains(item)) {
    Node* node = holders_[pool].find(item)->second;
    detach(node, pool);
    prune(node);
  }
}

void PrefixIndex::forget_path(Node* node) {
  for (; node->parent != nullptr; node = node->parent) {
    for (size_t pool = 0; pool < kinds_.size(); ++pool) detach(node, pool);
  }
}

void PrefixIndex::clear() {
  for (size_t pool = 0; pool < kinds_.size(); ++pool) {
    while (!holders_[pool].empty()) forget(pool, holders_[pool].begin()->first);
  }
}

void PrefixIndex::prune(Node* node) {
  while (node->visitors == 0 && node->children.empty() &&
         std::ranges::all_of(node->items, [](int32_t item) { return item == no_item; })) {
    Node* parent = node->parent;
    if (parent == nullptr) {
      std::erase_if(roots_, [&](const auto& root) { return &root.second == node; });
      return;
    }
    parent->children.erase(node->place);
    node = parent;
  }
}

}  // namespace gatefuse::state
