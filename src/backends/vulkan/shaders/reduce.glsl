// A sum of x and a maximum of y over the workgroup, in a fixed order. `threads` is a multiple of 16.

vec2 join(vec2 first, vec2 second) { return vec2(first.x + second.x, max(first.y, second.y)); }

#ifdef SUBGROUPS
// Calls take the halves in turn, so that none overwrites what the one before is still reading.
shared vec2 subgroup_results[threads];
uint reduce_half = 0;

vec2 reduce(vec2 own) {
  own = vec2(subgroupAdd(own.x), subgroupMax(own.y));
  reduce_half = threads / 2 - reduce_half;
  if (subgroupElect()) subgroup_results[reduce_half + gl_SubgroupID] = own;
  barrier();
  vec2 result = subgroup_results[reduce_half];
  for (uint i = 1; i < gl_NumSubgroups; ++i) result = join(result, subgroup_results[reduce_half + i]);
  return result;
}
#else
shared vec2 thread_results[threads];
shared vec2 column_results[16];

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
#endif
