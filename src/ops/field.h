// An operator's `fields` lists its public arguments. The bindings for C, Python and PyTorch visit that list,
// and name no argument themselves.
#pragma once

namespace gatefuse {

struct Field {
  // Without a trait, a tensor is an input that must be given, and an option has its member's default.
  enum Trait : unsigned {
    none = 0,
    optional = 1U << 0,      // a tensor that may be left out, or a count for which Python says None
    required = 1U << 1,      // an option with no default
    packed = 1U << 2,        // weights in any format
    cache = 1U << 3,         // keys or values, which may be packed
    any_stride = 1U << 4,    // a table [rows, pairs] whose last axis need not be contiguous
    updated = 1U << 5,       // read and written
    output = 1U << 6,        // only written; unless it is optional, Python allocates and returns it
    negated_in_c = 1U << 7,  // a flag that is on by default, since every default in C is zero
  };

  const char* name;  // as in the C struct
  unsigned traits = none;
  const char* python_name = name;
  // The arguments without one of which an updated tensor is only read.
  const char* updated_with = nullptr;
  const char* or_with = nullptr;

  constexpr bool has(Trait trait) const { return (traits & trait) != 0; }
};

// Calls visit(field, member, in_c), where in_c gives the member of that name of a C struct. What follows the
// member goes to Field.
#define GATEFUSE_FIELD_AS(name, member, ...) \
  visit(                                     \
      Field{#name, __VA_ARGS__}, member, [](auto& call) -> auto& { return call.name; })
#define GATEFUSE_FIELD(member, ...) GATEFUSE_FIELD_AS(member, member, __VA_ARGS__)

}  // namespace gatefuse
