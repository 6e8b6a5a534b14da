// Dumps core in native code, under a method that was replaced in mid-loop, a lambda, and ReadyToRun code.
using System.Collections.Generic;
using System.Runtime.InteropServices;

namespace Market;

static class Calls
{
    const int SIGSYS = 31;

    [DllImport("libc.so.6")]
    static extern int raise(int signal);

    static int Rest()
    {
        for (int round = 0; ; round++)
        {
            if (round == 1000000) return raise(SIGSYS) + 1;
        }
    }

    static void Main()
    {
        new List<string> { "one" }.ForEach(
            item => Rest());
    }
}
