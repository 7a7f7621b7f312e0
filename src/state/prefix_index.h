// Which items hold the state of which tokens, so that a sequence can start from what another has computed.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "state/layout.h"
#include "state/pool.h"

namespace gatefuse::state {

// A tree with a node for each page of tokens. Tokens are compared whole, so no collision of hashes can give
// one text the state of another. Any item of a node may be missing, since each pool evicts on its own.
class PrefixIndex {
 public:
  struct Node {
    Node* parent = nullptr;
    std::vector<int32_t> tokens;  // fewer than a page only in a leaf
    // For each pool, the page with these tokens, or the recurrent state after them.
    std::vector<int32_t> items;
    std::list<Node> children;
    std::list<Node>::iterator place;  // among the parent's children
    int visitors = 0;                 // the sequences that will add to it
  };

  struct Match {
    std::vector<Node*> path;  // from the root's child on; the last may match only in part
    int length = 0;           // the tokens whose state is all there
    int known = 0;            // the tokens that the tree has, with or without their state
  };

  // The pools must outlive it.
  PrefixIndex(std::vector<PoolKind> kinds, std::span<Pool> pools, int page_tokens);
  PrefixIndex(const PrefixIndex&) = delete;
  PrefixIndex& operator=(const PrefixIndex&) = delete;
  ~PrefixIndex() { clear(); }

  Match find(uint64_t group, std::span<const int32_t> tokens);
  // The first page that the token at this position sees.
  int first_seen_page(size_t pool, int position) const;

  // A node lives while it is visited, or while it or a descendant has an item.
  static Node* visit(Node* node);
  Node* visit_root(uint64_t group);
  Node* visit_child(Node* parent, std::span<const int32_t> tokens);
  void leave(Node* node);

  void attach(Node* node, size_t pool, int32_t item);  // in place of the one that it had
  void forget(size_t pool, int32_t item);
  void forget_path(Node* node);  // all items from there up to the root
  void clear();                  // all items

 private:
  void detach(Node* node, size_t pool);
  void prune(Node* node);

  std::vector<PoolKind> kinds_;
  std::span<Pool> pools_;
  int page_tokens_;
  std::map<uint64_t, Node> roots_;
  // Of each pool. A page is in several nodes if it was indexed before it was full.
  std::vector<std::multimap<int32_t, Node*>> holders_;
};

}  // namespace gatefuse::state
