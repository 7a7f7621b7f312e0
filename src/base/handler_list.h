// A list that a signal handler may walk at any moment.
#pragma once

#include <atomic>

namespace gatefuse {

// It takes no lock, so it also survives a fork. Entries are used again, and never freed.
template <class Entry>
class HandlerList {
 public:
  struct Node : Entry {
    std::atomic<bool> taken = true;  // its owner clears this to give it back
    Node* next = nullptr;
  };

  Node& take() {
    for (Node* node = first_; node != nullptr; node = node->next) {
      if (!node->taken.exchange(true)) return *node;
    }
    Node* node = new Node;
    node->next = first_;
    while (!first_.compare_exchange_weak(node->next, node)) {
    }
    return *node;
  }

  // Those that were given back are among them.
  Node* first() const { return first_; }

 private:
  std::atomic<Node*> first_ = nullptr;
};

}  // namespace gatefuse
