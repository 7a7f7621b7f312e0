// Reductions over the workgroup that finishes a row. `threads` is a power of two from 64 to 1024.

// Every step of the shader uses this in its own way, and ends with a barrier.
const uint scratch_words = 2048;
shared uint scratch[scratch_words];
shared uvec2 columns[32];
shared uvec2 reduced;

// An entry is a level and a token. The higher level wins, and of equals the lower token.
const uvec2 no_entry = uvec2(no_level, ~0u);
bool beats(uvec2 first, uvec2 second) { return int(first.x) > int(second.x) || (first.x == second.x && first.y < second.y); }
uvec2 better(uvec2 first, uvec2 second) { return beats(second, first) ? second : first; }

uvec2 scratch_entry(uint index) { return uvec2(scratch[index], scratch[scratch_words / 2 + index]); }
void set_scratch_entry(uint index, uvec2 entry) {
  scratch[index] = entry.x;
  scratch[scratch_words / 2 + index] = entry.y;
}

uvec2 join(bool sums, uvec2 first, uvec2 second) {
  return sums ? uvec2(floatBitsToUint(uintBitsToFloat(first.x) + uintBitsToFloat(second.x)), 0) : better(first, second);
}

uvec2 reduce(bool sums, uvec2 own) {
  set_scratch_entry(thread_index(), own);
  barrier();
  if (thread_index() < 32) {
    for (uint i = 32 + hidden_zero; i < threads; i += 32) own = join(sums, own, scratch_entry(thread_index() + i));
    columns[thread_index()] = own;
  }
  barrier();
  if (thread_index() == 0) {
    for (uint i = 1 + hidden_zero; i < 32; ++i) own = join(sums, own, columns[i]);
    reduced = own;
  }
  barrier();
  return reduced;
}

uvec2 group_best(uvec2 own) { return reduce(false, own); }
int group_peak(int own) { return int(group_best(uvec2(own, 0)).x); }
// In a fixed order.
float group_total(float own) { return uintBitsToFloat(reduce(true, uvec2(floatBitsToUint(own), 0)).x); }

#define for_tiles(index) for (uint index = thread_index(); index < arguments.row_tiles; index += threads)

float row_mass(bool of_given, int peak) {
  float mass = 0;
  for_tiles(index) {
    const Tile tile = load_tile(index);
    mass += (of_given ? tile.given_mass : tile.mass) * chance_of(of_given ? tile.given_peak : tile.peak, peak);
  }
  return group_total(mass);
}
