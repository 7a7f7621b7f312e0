// A sum and a maximum over the workgroup. It uses no subgroup operation, so its bits are the same for
// subgroups of any size. `threads` is a multiple of 16.

shared vec2 thread_results[threads];
shared vec2 column_results[16];

vec2 join(vec2 first, vec2 second) { return vec2(first.x + second.x, max(first.y, second.y)); }

// x is summed, and y is maximized.
vec2 reduce(vec2 own) {
  thread_results[thread_index()] = own;
  barrier();
  if (thread_index() < 16) {
    for (uint i = 16; i < threads; i += 16) own = join(own, thread_results[thread_index() + i]);
    column_results[thread_index()] = own;
  }
  barrier();
  vec2 result = column_results[0];
  for (uint i = 1; i < 16; ++i) result = join(result, column_results[i]);
  return result;
}
