// What the native tests share: assertions, and a small plan that uses every feature of the format.
#pragma once

#include <cstdlib>
#include <iostream>
#include <string>

#define CHECK(...) check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __LINE__)

inline void check(bool holds, const std::string& what, int line) {
    if (holds) return;
    std::cerr << "line " << line << " failed: " << what << "\n";
    std::exit(1);
}

inline bool contains(const std::string& whole, const std::string& part) { return whole.find(part) != whole.npos; }

inline std::string replaced(std::string text, const std::string& from, const std::string& to) {
    check(contains(text, from), "the text holds " + from, __LINE__);
    return text.replace(text.find(from), from.size(), to);
}

// An empty ELF header of 64 bytes, and then 0xFB, 0xFF and a last byte: 0x01 for sm 80, 0x02 for sm 90.
inline const std::string kCubin = "f0VMRg" + std::string(79, 'A') + "Pv_";

inline const std::string kPlan = R"({
  "version": 1, "op": "Sample",
  "inputs": [{"dtype": "float16", "shape": ["b", 8, "h", 5], "name": "map"}],
  "outputs": [{"dtype": "int32", "shape": ["b", ["ceil_div", "h", 2]], "name": null}],
  "scratch": [{"dtype": "int64", "shape": [["mul", "b", 11]]}, {"dtype": "uint8", "shape": [1]}],
  "kernels": [{"warps": 2, "images": {
    "80": {"cubin": ")" + kCubin +
                                 R"(AQ==", "entry": "old", "shared_bytes": 65536, "parameters": 5},
    "90": {"cubin": ")" + kCubin +
                                 R"(Ag==", "entry": "new", "shared_bytes": 16, "parameters": 6}}}],
  "variants": [{"layouts": ["hwc8", "linear"], "launches": [
    {"kernel": 0, "grid": [["floor_div", "h", 4], "b", 1],
     "arguments": [{"slot": 0}, {"slot": 1}, {"slot": 3}, ["min", ["add", "h", -100], ["max", "b", 0]]]}]}]
})";
