// Views of matrices, and laying them out as the operands of a product.
#pragma once

#include <vector>

#include "words.h"

template <class T>
struct Strided {
  T* data = nullptr;
  Index row_stride = 0;
  Index column_stride = 1;

  T* at(Index row, Index column = 0) const {
    return data + (row * row_stride + column * column_stride);
  }
  // A matrix that is absent stays so.
  Strided from(Index row, Index column) const {
    return data ? Strided{at(row, column), row_stride, column_stride} : *this;
  }
  Strided transposed() const { return {data, column_stride, row_stride}; }
  operator Strided<const T>() const { return {data, row_stride, column_stride}; }
};

template <class T>
using View = Strided<const T>;
using Matrix = Strided<float>;

// Vectors across a block. AVX2 has half the registers of AVX-512 and NEON.
constexpr int kWidest = kLanes == 8 ? 2 : 4;
// Columns in a panel of the right operand.
constexpr Index kPanel = kWidest * kLanes;

// A right operand of [rows, columns] words, stored as one panel after another. Zeros fill the last
// panel up to whole vectors.
template <class W>
struct Packed {
  W* data;
  Index rows, columns;

  Index size() const { return rows * round_up(columns, kLanes); }
  // From this row on, in the panel that starts at `column`.
  Strided<W> panel(Index row, Index column) const {
    const Index width = std::min(kPanel, round_up(columns - column, kLanes));
    return {data + column * rows + row * width, width};
  }
};

// Rows of factors, which must fill whole words, as those words.
inline View<Word> words_of(View<Factor> rows) {
  return {reinterpret_cast<const Word*>(rows.data), rows.row_stride / kPerWord};
}

inline Strided<Factor> factors_of(Strided<Word> rows) {
  return {as<Factor>(rows.data), rows.row_stride * kPerWord};
}

inline View<Factor> factors_of(View<Word> rows) {
  return {reinterpret_cast<const Factor*>(rows.data), rows.row_stride * kPerWord};
}

// Whether rows of this type and width are words where they lie.
template <class T>
constexpr bool are_words(Index width) {
  return std::is_same_v<T, Factor> && width % kPerWord == 0;
}

// `source` [rows, columns] with words along its rows: in place, or else copied to `spare`.
template <class T>
INLINE View<Word> along_rows(View<T> source, Index rows, Index columns, Strided<Word> spare) {
  if constexpr (std::is_same_v<T, Factor>)
    if (are_words<T>(columns) && are_words<T>(source.row_stride)) return words_of(source);
  const Strided<Factor> target = factors_of(spare);
  for (Index i = 0; i < rows; ++i) {
    copy(target.at(i), source.at(i), columns);
    clear(target.at(i, columns), columns % kPerWord);
  }
  return spare;
}

// Copies `source` [rows, columns] with words down its columns. Zeros fill whole vectors.
template <class T>
INLINE void down_columns(Strided<Word> target, View<T> source, Index rows, Index columns) {
  for (Index row = 0; row < rows; row += kPerWord) {
    const T* const values = source.at(row);
    Word* const own = target.at(row / kPerWord);
    for_each_vector(columns, [=](Index c, auto span) INLINED {
      store_bits(own + c, words_down(values + c, source.row_stride, rows - row, span), Whole{});
    });
  }
}

// Writes `source` [rows, all columns], which may be transposed, to `target` from its row `top` on.
template <class T>
OUTLINE void pack(const Packed<Word>& target, Index top, View<T> source, Index rows) {
  const Index columns = target.columns;
  if (source.column_stride == 1) {
    constexpr Index kRows = 16;  // A few at a time, so that reads and writes both come in runs.
    for (Index first = 0; first < rows; first += kRows)
      for (Index j = 0; j < columns; j += kPanel)
        down_columns(target.panel(top + first / kPerWord, j), source.from(first, j),
                     std::min(kRows, rows - first), std::min(kPanel, columns - j));
    return;
  }
  for (Index j = 0; j < columns; j += kLanes) {
    const Strided<Word> panel = target.panel(top, j / kPanel * kPanel).from(0, j % kPanel);
    const Index present = std::min(kLanes, columns - j);
    const auto pack_square = [=](Index k, Index count) INLINED {
      Vector square[kLanes];
      UNROLL for (Index i = 0; i < kLanes; ++i)
        square[i] = i < present ? (Vector)words_along(source.at(0, j + i) + k, count) : Vector{};
      transpose(square);
      UNROLL for (Index i = 0; i < kLanes; ++i)
        if (i < words(count)) store_bits(panel.at(k / kPerWord + i), square[i], Whole{});
    };
    constexpr Index kSide = kPerWord * kLanes;
    Index k = 0;
    for (; k + kSide <= rows; k += kSide) pack_square(k, kSide);
    if (k < rows) pack_square(k, rows - k);
  }
}

// Calls `visit(its number, its values)` for each column of a matrix.
template <class Visit>
void for_each_column(View<float> matrix, Index rows, Index columns, Visit visit) {
  const Index stride = spread(rows);
  std::vector<float> copies(kLine * stride);
  for (Index first = 0; first < columns; first += kLine) {
    const Index count = std::min(kLine, columns - first);
    for (Index k = 0; k < rows; ++k)
      for (Index j = 0; j < count; ++j) copies[j * stride + k] = *matrix.at(k, first + j);
    for (Index j = 0; j < count; ++j) visit(first + j, &copies[j * stride]);
  }
}
