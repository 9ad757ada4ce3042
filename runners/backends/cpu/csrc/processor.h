// What this processor can do. Choices rest on its features and never on a timing, so that replicas
// on like processors compute alike.
#pragma once

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "bfloat16.h"
#include "int16_format.h"

// Whether this build's bfloat16 product is faster than two float32 ones. In Intel's vectors it is not.
inline bool bfloat16_pays() {
#if defined(__AVX512BF16__) && !defined(AMX)
  return __builtin_cpu_is("amd");
#elif defined(HAS_BFLOAT16_PRODUCT)
  return true;
#else
  return false;
#endif
}

// The same for 16-bit integers. AMD's Zen and Zen 2 have one multiplier for them, and two for floats.
inline bool int16_pays() {
#if defined(HAS_INT16_PRODUCT)
  return !__builtin_cpu_is("amdfam17h");
#else
  return false;
#endif
}

// Whether this processor and its operating system run a variant. Ask the portable library, which
// runs anywhere.
inline bool supports(std::string_view name) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (name == "avx2") return avx2;
  if (name == "avx512") return avx512;
  if (name == "avx512-vnni") return vnni;
#if !defined(__clang__) || __clang_major__ >= 10
  if (name == "avx512-bf16") return vnni && __builtin_cpu_supports("avx512bf16");
#endif
#if defined(__linux__)
  if (unsigned a, b, c, d; name == "amx" && vnni && __get_cpuid_count(7, 0, &a, &b, &c, &d)) {
    // Linux lets a process use the tiles only once it has asked to.
    constexpr unsigned AMX_BF16 = 1 << 22, AMX_INT8 = 1 << 25, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
    return (d & AMX_BF16) && (d & AMX_INT8) && !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
  }
#endif
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long ASIMDDP = 1 << 20, BF16 = 1 << 14;
  const bool dotprod = getauxval(AT_HWCAP) & ASIMDDP;
  if (name == "neon-dotprod") return dotprod;
  if (name == "neon-bf16") return dotprod && (getauxval(AT_HWCAP2) & BF16);
#endif
  return name == "portable";
}
