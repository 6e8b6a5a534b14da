// Runs through much of libc for two seconds.
#include "work.h"
#include <regex.h>
#include <string.h>

static int by_text(const void *a, const void *b) { return strcoll(*(char **)a, *(char **)b); }

int main(void) {
    for (time_t round = 1; cpu_seconds() < 2; round++) {
        char *words[20], date[80];
        regex_t pattern;
        regcomp(&pattern, "^([0-9a-f]+[.,]?)*e[+-][0-9]{1,3} (Mon|T[a-z]+).*$", REG_EXTENDED | REG_ICASE);
        for (int at = 0; at < 20; at++) {
            struct tm parts;
            regmatch_t groups[3];
            time_t when = round * 86413 * at;
            strftime(date, sizeof date, "%a %d %b %Y %T", gmtime_r(&when, &parts));
            words[at] = malloc(100 + at * round % 3000);
            snprintf(words[at], 100, "%.9e %s %lx", round * 1.7 / (at + 1), date, timegm(&parts));
            regexec(&pattern, words[at], 3, groups, 0);
            double number;
            sscanf(words[at], "%lf %3s", &number, date);
        }
        qsort(words, 20, sizeof *words, by_text);
        for (int at = 0; at < 20; at++) free(words[at]);
        regfree(&pattern);
    }
}
