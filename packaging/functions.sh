home=/opt/gridmanager
# The scripts own this path, not the package manager, so that there is no moment at which a schedd finds nothing there.
wrapper=$home/bin/gridmanager-stock

set_wrapper() {
    mv -f -T "$wrapper.new" "$wrapper"
}

has_stand_in() {
    grep -qs '^# gridmanager was removed' "$wrapper"
}

systemd_runs() {
    [ -d /run/systemd/system ]
}

# The processes that pgrep finds, without those of containers and chroots. Anyone can start a setuid program under any
# name, so those are left out too.
processes() {
    for pid in $(pgrep "$@"); do
        if stat -L "/proc/$pid/root" >/dev/null 2>&1 && ! [ "/proc/$pid/root" -ef / ]; then continue; fi
        [ -u "/proc/$pid/exe" ] || echo "$pid"
    done
}

end_processes() {
    [ $# -gt 0 ] || return 0
    kill "$@" 2>/dev/null || true
    for pid do
        timeout 60 tail --pid="$pid" --sleep-interval=0.1 --follow /dev/null || kill -KILL "$pid" || true
    done
}

# Runs one of the two functions below for a running schedd. A configuration can run commands, so it acts as the schedd's account.
# A setuid program has root's id and its caller's environment. So that no process can pass for root's by becoming one
# meanwhile, or by taking over the number, the id is read first, and all through one folder.
at_schedd() (
    action=$2
    cd "/proc/$1" || exit
    uid=$(grep '^Uid:' status | cut -f 2) gid=$(grep '^Gid:' status | cut -f 2)
    [ ! -u exe ] && [ -e exe ] || exit
    config=$(tr '\0' '\n' <environ | sed -n '/^CONDOR_CONFIG=/{p;q}')
    name=$(tr '\0' '\n' <cmdline | sed -n '/^-local-name$/{n;p;q}')
    cd /
    set -- setpriv --reuid="$uid" --regid="$gid" --clear-groups env -i PATH="$PATH" ${config:+"$config"} timeout 20
    file=$("$@" condor_config_val -subsystem SCHEDD ${name:+-local-name "$name"} SCHEDD_ADDRESS_FILE) &&
        address=$("$@" head -n 1 -- "$file") &&
        "$action" "$@"
)

print_gridmanager() {
    "$@" condor_config_val -address "$address" -schedd GRIDMANAGER
}

# With the service's expression in Managed, condor_gridmanager would hear of a hold late, and log it a second time.
make_managed_plain() {
    "$@" condor_qedit -name "$address" -constraint 'JobUniverse == 9 && Managed =?= "External"' Managed '"External"'
}

# True if a schedd has the wrapper in force, won't say, or would have it after its next start.
wrapper_is_named() {
    for schedd in $(processes -x condor_schedd); do
        program=$(at_schedd "$schedd" print_gridmanager 2>/dev/null) && [ "${program##*/}" != gridmanager-stock ] || return 0
    done
    # The files, not the values: the lines may hold for one schedd only.
    {
        set +e
        condor_config_val -config
        sed -n 's/^CONDOR_CONFIG=//p' /etc/gridmanager/*.env | tr -d "\"'" | while read -r config; do
            CONDOR_CONFIG=$config condor_config_val -config
        done
    } 2>/dev/null | sed -n 's|^[[:space:]]*/|/|p' | tr '\n' '\0' | xargs -0 cat 2>/dev/null |
        grep -q '^[^#]*/gridmanager-stock'
}

forget_compiled() {
    find "$home/runtime" -name __pycache__ -prune -exec rm -rf {} +
}

after_install() {
    if has_stand_in && wrapper_is_named; then
        echo "gridmanager: HTCondor still has the lines from 'gridmanager condor-config', and they count again." >&2
        echo "gridmanager: Start the service in manage mode, or delete them and run condor_reconfig." >&2
    fi
    ln -sfn ../libexec/gridmanager-stock "$wrapper.new"
    set_wrapper
    forget_compiled
    find "$home/runtime" -depth -type d -empty -delete
    "$home/runtime/bin/python" -I -W ignore -m compileall -qq "$home/runtime/lib" || true
    if systemd_runs; then
        systemctl daemon-reload || true
        systemctl try-restart gridmanager.service 'gridmanager@*.service' ||
            echo "gridmanager: an instance did not start again. See: systemctl status 'gridmanager*'" >&2
    fi
}

before_removal() {
    if systemd_runs; then
        systemctl stop gridmanager.service 'gridmanager@*.service' || true
    fi
    systemctl --quiet --no-reload disable gridmanager.service gridmanager@.service 2>/dev/null || true
    # Those started by hand, too: a job must never have two managers.
    end_processes $(processes -f "^$home/runtime/bin/python -I [^ ]*/gridmanager( --config[= ][^ ]+)? run( |\$)")
    if wrapper_is_named; then
        hand_back
    else
        rm -f "$wrapper"
    fi
    forget_compiled
}

hand_back() {
    rm -f "$wrapper.new"
    cp "$home/libexec/stand-in" "$wrapper.new"
    chmod 755 "$wrapper.new"
    set_wrapper
    for schedd in $(processes -x condor_schedd); do
        if [ "$(at_schedd "$schedd" print_gridmanager 2>/dev/null)" -ef "$wrapper" ]; then
            at_schedd "$schedd" make_managed_plain >/dev/null 2>&1 || true
            # These still leave our jobs alone. A reconfiguration makes the schedd start new ones at once.
            # Its jobs are its children too, but lack its real id.
            end_processes $(processes -P "$schedd" -U "$(ps -o ruid= -p "$schedd" | tr -d ' ')" \
                -f '^condor_gridmanager |/gridmanager-stock ')
            kill -HUP "$schedd" || true
        fi
    done
    echo "gridmanager: HTCondor may still run $wrapper, which now gives every job to condor_gridmanager." >&2
    echo "gridmanager: Delete the lines from 'gridmanager condor-config', run condor_reconfig, then delete $home." >&2
}

after_removal() {
    if systemd_runs; then
        systemctl daemon-reload || true
    fi
}
