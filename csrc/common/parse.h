// The numbers in the names of steps and forms.
#pragma once

#include <clocale>
#include <cstdlib>

#if __has_include(<xlocale.h>)
#include <xlocale.h>
#endif

namespace kge::KGE_TARGET {

// strtod follows the process's locale, and Apple's library has no from_chars for floating-point numbers.
inline double parse_number(const char* text) {
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", locale_t{});
  return strtod_l(text, nullptr, plain);
}

}  // namespace kge::KGE_TARGET
