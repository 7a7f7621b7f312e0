// Blocks are random bytes whose scale fields are then set. The fields are found by changing bits and
// watching the decoder, so a new format needs no code here.
#include "synthetic/weights.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "formats/f8_e4m3.h"
#include "formats/formats.h"
#include "formats/plain_block.h"

namespace gatefuse::synthetic {
namespace {

using Bytes = std::vector<uint8_t>;
using formats::group_values;
using formats::Scales;

struct Decoder {
  int groups;
  int block_bytes;
  Scales (*scales)(const uint8_t* block, int group);
  std::array<int, group_values> (*centred_codes)(const uint8_t* block, int group);
};

template <class Format>
Decoder decoder_of() {
  return {Format::block_values / group_values, Format::block_bytes,
          [](const uint8_t* block, int group) { return Format::scales(formats::PlainBlock{block}, group); },
          [](const uint8_t* block, int group) {
            const auto codes = Format::codes(formats::PlainBlock{block}, group);
            std::array<int, group_values> centred{};
            for (int i = 0; i < group_values; ++i) centred[i] = static_cast<int>(codes[i]) - Format::zero;
            return centred;
          }};
}

// The bits of a block that one member of Scales depends on, in rising order.
template <class Member>
std::vector<int> bits_of(const Decoder& decoder, Member Scales::*member) {
  const Bytes plain(decoder.block_bytes, 0x3C);  // an ordinary number in any kind of field
  std::vector<int> found;
  for (int bit = 0; bit < decoder.block_bytes * 8; ++bit) {
    Bytes changed = plain;
    changed[bit / 8] ^= 1U << (bit % 8);
    for (int group = 0; group < decoder.groups; ++group) {
      if (decoder.scales(changed.data(), group).*member == decoder.scales(plain.data(), group).*member)
        continue;
      found.push_back(bit);
      break;
    }
  }
  return found;
}

// A block, with the scale and minimum that give it zero mean and unit deviation.
struct Pattern {
  Bytes bytes;
  float scale = 0;
  float minimum = 0;
};

class Generator {
 public:
  explicit Generator(const Decoder& decoder)
      : decoder_(decoder),
        scale_bits_(bits_of(decoder, &Scales::scale)),
        minimum_bits_(bits_of(decoder, &Scales::minimum)),
        minimum_multiplier_bits_(bits_of(decoder, &Scales::minimum_multiplier)) {
    if (scale_bits_.size() == 16) {
      Bytes block(decoder.block_bytes);
      write_half(block.data(), scale_bits_, 1);
      scale_unit_ = decoder.scales(block.data(), 0).scale;
    } else {
      list_byte_scales();
    }
    Random random(2);
    patterns_.resize(32768 / decoder.groups / (minimum_bits_.empty() ? 1 : 4));
    for (Pattern& pattern : patterns_) pattern = make_pattern(random);
  }

  void fill(const Tensor& tensor, Random& random, float deviation) const {
    const int64_t row_bytes = tensor.row_bytes();
    const auto block_bytes = static_cast<size_t>(decoder_.block_bytes);
    // Copying from a stock of finished blocks is several times faster than finishing each one.
    const int64_t stocked = std::min<int64_t>(tensor.bytes() / decoder_.block_bytes, 4096);
    Bytes stock(stocked * block_bytes);
    for (int64_t i = 0; i < stocked; ++i) finish(&stock[i * block_bytes], random, deviation);
    int64_t written = 0;
    for (int64_t row = 0; row < tensor.rows(); ++row) {
      std::byte* start = tensor.row(row);
      for (int64_t offset = 0; offset < row_bytes; offset += decoder_.block_bytes, ++written) {
        const int64_t pick = written < stocked ? written : random.below(stocked);
        std::memcpy(start + offset, &stock[pick * block_bytes], block_bytes);
      }
    }
  }

 private:
  void list_byte_scales() {
    Bytes block(decoder_.block_bytes);
    for (int code = 0; code < 256; ++code) {
      block[scale_bits_.front() / 8] = static_cast<uint8_t>(code);
      const float scale = decoder_.scales(block.data(), 0).scale;
      if (scale > 0) byte_scales_.emplace_back(scale, code);
    }
    std::sort(byte_scales_.begin(), byte_scales_.end());
    const auto repeated = std::ranges::unique(byte_scales_, {}, &std::pair<double, uint8_t>::first);
    byte_scales_.erase(repeated.begin(), repeated.end());
  }

  // Brings each minimum multiplier near its group's multiplier, as a quantizer does for centred weights.
  void centre_groups(Bytes& block) const {
    const auto mismatch = [&] {
      int sum = 0;
      for (int group = 0; group < decoder_.groups; ++group) {
        const Scales scales = decoder_.scales(block.data(), group);
        sum += std::abs(scales.multiplier - scales.minimum_multiplier);
      }
      return sum;
    };
    int best = mismatch();
    for (int pass = 0; pass < 2; ++pass) {
      for (const int bit : minimum_multiplier_bits_) {
        block[bit / 8] ^= 1U << (bit % 8);
        const int changed = mismatch();
        if (changed >= best) block[bit / 8] ^= 1U << (bit % 8);
        best = std::min(best, changed);
      }
    }
  }

  Pattern make_pattern(Random& random) const {
    Bytes block(decoder_.block_bytes);
    for (uint8_t& byte : block) byte = static_cast<uint8_t>(random.bits());
    centre_groups(block);
    // With a scale of 1, each value is term - minimum * offset.
    double terms = 0, offsets = 0, term_squares = 0, offset_squares = 0, products = 0;
    for (int group = 0; group < decoder_.groups; ++group) {
      const Scales scales = decoder_.scales(block.data(), group);
      const double offset = scales.minimum_multiplier;
      for (const int code : decoder_.centred_codes(block.data(), group)) {
        const double term = scales.multiplier * code;
        terms += term;
        offsets += offset;
        term_squares += term * term;
        offset_squares += offset * offset;
        products += term * offset;
      }
    }
    const double minimum = minimum_bits_.empty() ? 0 : terms / std::max(offsets, 1.0);
    const double squares = term_squares - 2 * minimum * products + minimum * minimum * offset_squares;
    const double scale = std::sqrt(decoder_.groups * group_values / std::max(squares, 1.0));
    return {std::move(block), static_cast<float>(scale), static_cast<float>(scale * minimum)};
  }

  void finish(uint8_t* block, Random& random, float deviation) const {
    const Pattern& pattern = patterns_[random.below(static_cast<int64_t>(patterns_.size()))];
    std::copy(pattern.bytes.begin(), pattern.bytes.end(), block);
    auto size = deviation * static_cast<float>(std::sqrt(0.4 + 1.2 * random.uniform()));
    if (!byte_scales_.empty()) {
      for (int byte = scale_bits_.front() / 8; byte <= scale_bits_.back() / 8; ++byte)
        block[byte] = byte_scale(size * pattern.scale, random);
      return;
    }
    // Codes are not quite symmetric about their zero; scales of either sign make the mean vanish.
    if (minimum_bits_.empty() && random.below(2) == 0) size = -size;
    write_half(block, scale_bits_, size * pattern.scale / scale_unit_);
    if (minimum_bits_.empty()) return;
    write_half(block, minimum_bits_, size * pattern.minimum);
    // Some formats store the minimum negated.
    if (decoder_.scales(block, 0).minimum * pattern.minimum < 0)
      write_half(block, minimum_bits_, -size * pattern.minimum);
  }

  // One of the two nearest scales, with odds that give the wanted square on average.
  uint8_t byte_scale(float wanted, Random& random) const {
    const auto above = std::lower_bound(byte_scales_.begin() + 1, byte_scales_.end() - 1,
                                        std::pair<double, uint8_t>{wanted, 0});
    const auto below = above - 1;
    const double square =
        std::lerp(below->first * below->first, above->first * above->first, random.uniform());
    return square < static_cast<double>(wanted) * wanted ? above->second : below->second;
  }

  static void write_half(uint8_t* block, const std::vector<int>& field, float value) {
    const uint16_t bits = float_to_half(value);
    for (int i = 0; const int place : field) {
      uint8_t& byte = block[place / 8];
      byte = (byte & ~(1U << place % 8)) | (bits >> i++ & 1U) << place % 8;
    }
  }

  Decoder decoder_;
  std::vector<int> scale_bits_;
  std::vector<int> minimum_bits_;
  std::vector<int> minimum_multiplier_bits_;
  std::vector<std::pair<double, uint8_t>> byte_scales_;  // rising; empty if the scale is an f16
  float scale_unit_ = 1;                                 // the scale whose f16 is 1
  std::vector<Pattern> patterns_;
};

// F8_E4M3, in short runs from a stock.
void fill_float_bytes(const Tensor& tensor, Random& random, float deviation) {
  using Format = formats::F8_E4M3;
  constexpr uint8_t largest = 0x7E;
  const HostTensor wanted = gaussian(Type::f32, {std::min<int64_t>(tensor.bytes(), 4096)}, random, deviation);
  Bytes stock;
  for (const float value : std::span(wanted.data<float>(), wanted.view().columns())) {
    const uint16_t half = float_to_half(value / Format::half_unit);
    stock.push_back(std::min<int>(((half & 0x7FFF) + 0x40) >> 7, largest) | (half >> 8 & 0x80));
  }
  // With each value's opposite, the stock's own mean is 0.
  for (size_t i = 0, count = stock.size(); i < count; ++i) stock.push_back(stock[i] ^ 0x80);
  for (int64_t row = 0; row < tensor.rows(); ++row) {
    for (int64_t first = 0, count = 0; first < tensor.columns(); first += count) {
      count = std::min<int64_t>({tensor.columns() - first, 16, std::ssize(stock)});
      std::memcpy(tensor.row(row) + first, &stock[random.below(std::ssize(stock) - count + 1)], count);
    }
  }
}

}  // namespace

void fill_weights(const Tensor& tensor, Random& random, float deviation) {
  if (tensor.empty()) return;
  formats::visit(tensor.type, [&]<class Format>(Format) {
    if constexpr (Format::quantized) {
      static const Generator generator(decoder_of<Format>());
      generator.fill(tensor, random, deviation);
    } else if constexpr (Format::type == Type::f8_e4m3) {
      fill_float_bytes(tensor, random, deviation);
    } else {
      fill_gaussian(tensor, random, deviation);
    }
  });
}

HostTensor weights(Type type, std::initializer_list<int64_t> shape, Random& random, float deviation) {
  HostTensor tensor(type, shape);
  fill_weights(tensor.view(), random, deviation);
  return tensor;
}

}  // namespace gatefuse::synthetic
