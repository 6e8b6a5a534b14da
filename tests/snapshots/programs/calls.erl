%% Dumps core in a BIF, under a fun that a function of the library calls.
-module(calls).
-export([start/0, rest/1]).

start() ->
    lists:foreach(fun(How) -> {calls:rest(How)} end, [abort]),
    ok.

rest(How) ->
    {erlang:halt(How, [])}.
