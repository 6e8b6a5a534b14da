// Runs through much of the C++ library's templates for two seconds.
#include "work.h"
#include <algorithm>
#include <map>
#include <regex>
#include <unordered_map>

int main() {
    for (long round = 1; cpu_seconds() < 2; round++) {
        std::regex pattern("(\\d+)-([a-z]{2,4}|x*)(?:\\.\\w)?");
        std::map<std::string, std::vector<long>> ordered;
        std::unordered_map<long, std::string> hashed;
        std::vector<std::string> words;
        for (long at = 0; at < 60; at++) {
            words.push_back(std::to_string(round * at * 7919 % 1013) + "-abc.d");
            ordered[std::regex_replace(words.back(), pattern, "$2$1")].push_back(at);
            hashed[at * round] = words.back();
        }
        std::stable_sort(words.begin(), words.end());
        std::sort(words.begin(), words.end(), [](auto &a, auto &b) { return a > b; });
    }
}
