// The draw from a row that has a temperature and a finite peak.
//
// A cut is the highest logit such that the tokens from there up have a needed weight. top_k weighs each token
// as 1, and top_p by its probability. The weights are integers, so the order of atomic additions does not matter.

int peak;
int low;  // the levels that the cut lies between
int high;
uint missing;  // of the needed weight, without the levels above `high`
float unit;    // the peak's weight, or 0 to count tokens
uint shift;    // from levels to the bins of `scratch`

float own_mass;
uvec2 own_best;

// Tile i is bit i / 128 of word i % 128, so that neighbours go to different teams.
const uint wanted_words = largest_tile_count / 32;
shared uint wanted[wanted_words];
shared uint bin_sums[64];
shared uvec3 narrowed;

const uint sweep_bins = 0;
const uint sweep_mass = 1;
const uint sweep_race = 2;

uvec2 entry_of(int level, uint token) { return uvec2(score_of(level, peak, token), token); }

void add_to_bin(int level) {
  if (level < low || level > high) return;
  atomicAdd(scratch[uint(high - level) >> shift], unit == 0 ? 1 : uint(round(chance_of(level, peak) * unit)));
}

// Visits the tokens from `low` up, in the tiles that can matter. In a race, those are the ones whose winner
// falls to the cut, and had a score that would have won.
void sweep(uint kind) {
  for (uint word = thread_index(); word < wanted_words; word += threads) wanted[word] = 0;
  barrier();
  for_tiles(index) {
    const Tile tile = load_tile(index);
    bool matters = tile.peak >= low;
    if (kind == sweep_bins) matters = matters && tile.least <= high;
    if (kind == sweep_race)
      matters = matters && tile.winner_level < low && score_of(tile.winner_level, peak, tile.winner) >= int(own_best.x);
    if (matters) atomicOr(wanted[index % wanted_words], 1u << index / wanted_words);
  }
  barrier();
  for (uint word = thread_index() / 32; word < wanted_words; word += threads / 32) {
    for (uint left = wanted[word]; left != 0; left &= left - 1) {
      const uint first = (findLSB(left) * wanted_words + word) * tile_logits + thread_index() % 32;
      uint bits[lane_tokens];
      [[unroll]] for (uint i = 0; i < lane_tokens; ++i)
        bits[i] = token_word_or(minus_infinity, adjusted_logits, first + 32 * i);
      [[unroll]] for (uint i = 0; i < lane_tokens; ++i) {
        const int level = level_of(bits[i]);
        if (kind == sweep_bins) add_to_bin(level);
        if (kind == sweep_mass && level >= low) own_mass += chance_of(level, peak);
        if (kind == sweep_race && level >= low) own_best = better(own_best, entry_of(level, first + 32 * i));
      }
    }
  }
  barrier();
}

// Keeps one of 2048 parts of the cut's range. If the weight falls short, all tokens stay.
void narrow(bool by_peaks) {
  const uint span = uint(high - low);
  shift = max(findMSB(span) - 10, 0);
  for (uint bin = thread_index(); bin < scratch_words; bin += threads) scratch[bin] = 0;
  barrier();
  if (thread_index() == 0) narrowed = uvec3(low, low, 0);
  if (by_peaks) {
    for_tiles(index) add_to_bin(load_tile(index).peak);
    barrier();
  } else {
    sweep(sweep_bins);
  }
  uint own = 0;
  if (thread_index() < 64) {
    // Each starts in another bank.
    for (uint i = hidden_zero; i < 32; ++i) own += scratch[32 * thread_index() + (thread_index() + i) % 32];
    bin_sums[thread_index()] = own;
  }
  barrier();
  if (own != 0) {
    uint above = 0;
    for (uint i = hidden_zero; i < 64; ++i) above += i < thread_index() ? bin_sums[i] : 0;
    if (above < missing && above + own >= missing) {
      uint bin = 32 * thread_index();
      uint through = above;
      for (uint i = hidden_zero; i < 32; ++i) {
        through += scratch[32 * thread_index() + i];
        if (through < missing) {
          above = through;
          ++bin;
        }
      }
      const uint bottom = uint(high) - min((bin << shift) + ((1u << shift) - 1), span);
      const bool needs_all = above + scratch[bin] == missing;
      narrowed = uvec3(bottom, needs_all ? bottom : uint(high) - (bin << shift), missing - above);
    }
  }
  barrier();
  low = int(narrowed.x);
  high = int(narrowed.y);
  missing = narrowed.z;
}

// The tiles' peaks are some of the tokens, so their cut is a floor for that of all. Few tiles reach it.
void open_cut(uint needed) {
  high = peak;
  missing = needed;
  [[dont_unroll]] for (uint turn = hidden_zero; turn < 2 && low < high; ++turn) narrow(true);
  high = peak;
  missing = needed;
}

uint draw_from_low() {
  own_best = no_entry;
  for_tiles(index) {
    const Tile tile = load_tile(index);
    if (tile.winner_level >= low) own_best = better(own_best, entry_of(tile.winner_level, tile.winner));
  }
  own_best = group_best(own_best);
  if (low == lowest_level) return own_best.y;
  sweep(sweep_race);
  return group_best(own_best).y;
}

void keep_share_of_peak(float share) { low = max(low, min(level_of(value_at(peak) + log(share)), peak)); }

uint draw(int row_peak) {
  peak = row_peak;
  low = lowest_level;
  if (top_k != 0 || top_p < 1) {
    int least = infinite_level;
    for_tiles(index) least = min(least, load_tile(index).least);
    low = -group_peak(-least);
  }
  if (top_k != 0) {
    unit = 0;
    open_cut(top_k);
    while (low < high) narrow(false);
  }
  if (top_p < 1) {
    own_mass = 0;
    if (top_k != 0) sweep(sweep_mass);
    const float total = top_k != 0 ? group_total(own_mass) : row_mass(false, peak);
    // All tokens below this one have less than the share that goes.
    keep_share_of_peak((1 - top_p) * total / float(arguments.logits.columns));
    unit = 2147483648.0 / total;
  }
  if (min_p != 0) keep_share_of_peak(min_p);
  high = low;
  if (top_p < 1) open_cut(uint(ceil(top_p * 2147483648.0)));

  // Only a winner within the range of top_p's cut makes it necessary to narrow that further.
  uint token = 0;
  int level = no_level;
  while (level < high) {
    if (low < high) narrow(false);
    if (level < low) {
      token = draw_from_low();
      level = level_of(token_word_or(0, adjusted_logits, token));
    }
  }
  return token;
}
