# The tree is complete as it is: nothing is stripped, compiled or scanned, and it provides no library to other packages.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _buildhost localhost
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: gridmanager
Version: @@version
Release: @@release.el9
Summary: @@summary
License: Unspecified
AutoReqProv: no
Requires: @@python, bash, glibc >= @@glibc, libgcc, libstdc++, zlib
Requires(posttrans,preun): @@python, bash, coreutils, findutils, grep, procps-ng, sed, util-linux

%description
@@description

%install
mkdir -p %{buildroot}
cp -a '@@tree/.' %{buildroot}

# After the transaction, when the old version's files are gone.
%posttrans
@@functions
after_install

%preun
@@functions
if [ "$1" -eq 0 ]; then before_removal; fi

%postun
@@functions
after_removal

%files
%defattr(-,root,root,-)
/opt/gridmanager
/usr/bin/gridmanager
%dir /etc/gridmanager
%config(noreplace) /etc/gridmanager/gridmanager.yaml
/usr/lib/systemd/system/*
/usr/share/gridmanager
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/gridmanager
%doc /usr/share/man/man1/*
