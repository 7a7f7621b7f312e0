// What both shaders of sample know of a row of logits. The settings and the noise are those of
// ops/sample_rules.h. Logits are compared as levels, integers in the same order, since a driver need not
// keep NaN and the infinities in comparisons.

// A team of 32 threads holds one tile, and lane l its tokens l, l + 32 and so on.
const uint lane_tokens = tile_logits / 32;
const uint minus_infinity = 0xFF800000u;
const int infinite_level = 0x7F800000;
const int lowest_level = -0x7F7FFFFF;  // of the finite ones
const int no_level = -0x7FFFFFFF;

// NaN counts as infinity.
int level_of(uint bits) {
  const int size = int(bits & 0x7FFFFFFFu);
  return size > infinite_level ? infinite_level : int(bits) < 0 ? -size : size;
}
int level_of(float value) { return level_of(floatBitsToUint(value)); }
uint bits_at(int level) { return level < 0 ? uint(-level) | 0x80000000u : uint(level); }
float value_at(int level) { return uintBitsToFloat(bits_at(level)); }
bool is_finite(int level) { return abs(level) < infinite_level; }

// What the first shader tells the second about a tile. A mass is the sum of e^(logit - peak).
struct Tile {
  int given_peak;
  float given_mass;
  int peak;  // these are of the adjusted logits
  float mass;
  int least;  // of the finite ones
  // The token that a draw from this tile alone gives, with no cut.
  int winner_level;
  uint winner;
};

uint row;
Wide given_logits;
Wide bias;  // these three are 0 for a row without them
Wide mask;
Wide counts;
bool has_table;
Wide adjusted_logits;  // the given ones, without a table
float inverse_temperature;  // 0 for the largest logit
uint top_k;
float top_p;
float min_p;
uvec2 noise_key;

Wide tile_address(uint index) { return advance(arguments.tiles, Wide(32, 0), row * arguments.row_tiles + index); }

Tile load_tile(uint index) {
  const Wide address = tile_address(index);
  const uvec4 first = InputQuads(address).at[0];
  const uvec4 second = InputQuads(address).at[1];
  return Tile(int(first.x), uintBitsToFloat(first.y), int(first.z), uintBitsToFloat(first.w), int(second.x),
              int(second.y), second.z);
}

void store_tile(uint index, Tile tile) {
  const Wide address = tile_address(index);
  Quads(address).at[0] = uvec4(tile.given_peak, floatBitsToUint(tile.given_mass), tile.peak, floatBitsToUint(tile.mass));
  Quads(address).at[1] = uvec4(tile.least, tile.winner_level, tile.winner, 0);
}

uint word_or(uint absent, Wide words, uint index) { return word_or(absent, words, index, arguments.logits.data); }

// Of a row as long as the vocabulary.
uint token_word_or(uint past_the_end, Wide words, uint token) {
  const uint word = InputWords(words).at[min(token, arguments.logits.columns - 1)];
  return token < arguments.logits.columns ? word : past_the_end;
}

// A positive normal number of at most `highest`.
float setting_or(float otherwise, uint bits, uint highest) {
  return bits >= 0x00800000u && bits <= highest ? uintBitsToFloat(bits) : otherwise;
}

Wide table_row(SampleTable table) {
  const uint index = word_or(~0u, table.rows, row);
  return index < table.count ? row_of(table.entries, index) : Wide(0);
}

uint scramble(uint bits, uint salt) {
  bits = (bits ^ bits >> 16) * 0x21F0AAADu + salt;
  bits = (bits ^ bits >> 15) * 0x735A2D97u;
  return (bits ^ bits >> 15) * 0x9E3779B1u;
}

void open_row(uint index) {
  const uint one = 0x3F800000u;
  row = index;
  given_logits = row_of(arguments.logits, row);
  bias = table_row(arguments.bias);
  mask = table_row(arguments.mask);
  counts = table_row(arguments.counts);
  has_table = given(bias) || given(mask) || given(counts);
  adjusted_logits = has_table ? row_of(arguments.adjusted, row) : given_logits;

  const float temperature = setting_or(0, word_or(0, arguments.temperatures, row), uint(-lowest_level));
  const bool draws = temperature != 0;
  inverse_temperature = draws ? 1 / min(temperature, 1e30) : 0;
  top_k = word_or(0, arguments.top_k, row);
  top_k = draws && top_k < arguments.logits.columns ? top_k : 0;
  top_p = draws ? setting_or(1, word_or(0, arguments.top_p, row), one) : 1;
  min_p = setting_or(0, word_or(0, arguments.min_p, row), one);

  const uint low = scramble(word_or(0, arguments.seeds, 2 * row), 1);
  const uint high = scramble(word_or(0, arguments.seeds, 2 * row + 1) + low, 2);
  noise_key.x = scramble(word_or(0, arguments.positions, row) + high, low);
  noise_key.y = scramble(noise_key.x + low, high);
}

// The level of a score, from a finite logit and any peak that its rivals share.
int score_of(int level, int peak, uint token) {
  const float u = (float(min(scramble(token ^ noise_key.x, noise_key.y), 0xFFFFFF00u)) + 0.5) * (1.0 / 4294967296.0);
  // A device's logarithm is too coarse near 1.
  const float series = u * (1 + u * (0.5 + u * (1.0 / 3 + u * 0.25)));
  precise float gap = (value_at(level) - value_at(peak)) * inverse_temperature;
  return level_of(gap - log(u < 1.0 / 32 ? series : -log(1 - u)));
}

// Relative to a finite peak.
float chance_of(int level, int peak) { return level >= lowest_level ? exp(value_at(level) - value_at(peak)) : 0; }
